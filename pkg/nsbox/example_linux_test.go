package nsbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

func Example() {
	ctx := context.Background()
	box, err := nsbox.New(ctx, nsbox.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer box.Close()

	if err := box.WriteFile("main.py", []byte("print(6 * 7)"), 0o644); err != nil {
		log.Fatal(err)
	}
	out, err := box.Command(ctx, "python3", "main.py").Output()
	fmt.Printf("%s%v\n", out, err)
	// Output:
	// 42
	// <nil>
}

func ExampleCommand() {
	config := nsbox.Config{Limits: nsbox.Limits{Timeout: 50 * time.Millisecond}}
	err := nsbox.Command(context.Background(), config, "sleep", "60").Run()
	if exit, ok := errors.AsType[*nsbox.ExitError](err); ok {
		fmt.Println(exit.Reason, exit.ExitCode)
	}
	// Output: timeout 124
}

func ExamplePool() {
	ctx := context.Background()
	pool, err := nsbox.NewPool(ctx, nsbox.Config{}, nsbox.PoolOptions{Size: 2})
	if err != nil {
		log.Fatal(err)
	}
	defer pool.Close()

	// Each command has a sandbox that nothing ran in before.
	for range 2 {
		out, _ := pool.Command(ctx, "sh", "-c", "echo run >>log; cat log").Output()
		fmt.Printf("%s", out)
	}
	// Output:
	// run
	// run
}
