//go:build linux

package integration

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/nsbox/nsbox/pkg/nsbox"
)

// Each way for a command to start and end meets each other, in one sandbox.
func TestCommandsOfEveryFateSpareTheirSandbox(t *testing.T) {
	box := newBox(t, nsbox.Config{})
	shell(t, box, "sleep 600 & echo $! >pid")
	var workers sync.WaitGroup
	for seed := range uint64(4) {
		workers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range scaled(20, 2000) {
				cmd, err := runAtRandom(t.Context(), box, random)
				if cmd.Result != nil {
					assert.NotEqual(t, nsbox.ReasonLost, cmd.Result.Reason, cmd.Args)
				} else if !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, fs.ErrNotExist) {
					assert.ErrorIs(t, err, fs.ErrPermission, cmd.Args)
				}
			}
		})
	}
	workers.Wait()
	shell(t, box, "kill -0 $(cat pid)")
}

func runAtRandom(ctx context.Context, box *nsbox.Sandbox, random *rand.Rand) (*nsbox.Cmd, error) {
	sometimes := func() bool { return random.IntN(4) == 0 }
	upTo := func(most time.Duration) time.Duration { return 1 + time.Duration(random.Int64N(int64(most))) }
	programs := [][]string{
		{"true"}, {"./missing"}, {"missing"}, {"/usr"}, {"sleep", "5"}, {"yes"}, {"cat"},
		{"sh", "-c", "sleep 0.05 &"}, {"sh", "-c", "kill -STOP $$"}, {"sh", "-c", "kill 0"}, {"sh", "-c", "(setsid sleep 1 &); sleep 5"},
	}
	if sometimes() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, upTo(4*time.Millisecond))
		defer cancel()
	}
	args := programs[random.IntN(len(programs))]
	cmd := box.Command(ctx, args[0], args[1:]...)
	cmd.Stdout, cmd.Timeout = io.Discard, upTo(20*time.Millisecond)
	if sometimes() {
		cmd.Dir = "missing"
	}
	if sometimes() {
		cmd.Terminal = &nsbox.WindowSize{Rows: 24, Cols: 80}
	}
	if sometimes() {
		cmd.CPUTime, cmd.MaxOutput = time.Millisecond, 100
	}
	if sometimes() {
		cmd.Stdin = bytes.NewReader(make([]byte, random.IntN(300_000)))
	}
	if err := cmd.Start(); err != nil {
		return cmd, err
	}
	if sometimes() {
		_ = cmd.Signal(syscall.SIGTERM) // it may have ended
	}
	return cmd, cmd.Wait()
}
