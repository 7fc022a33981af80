// Package nsbox runs code that nobody trusts.
//
// A [Sandbox] has its own users, processes, files and network, under limits on
// CPU, memory and time, and a system call filter. The zero [Config] is the safe
// one. Commands read like those of os/exec, and files like those of [os.Root]:
//
//	box, err := nsbox.New(ctx, nsbox.Config{ProjectDir: "data"})
//	if err != nil {
//		return err
//	}
//	defer box.Close()
//	out, err := box.Command(ctx, "python3", "-c", "print(6 * 7)").Output()
//
// [Command] runs one command in a sandbox of its own, and a [Pool] keeps fresh
// sandboxes ready.
//
// A sandbox's first process is the calling program, executed again. Importing
// this package arranges that, so main needs no call, and neither main nor any
// initialiser that could reach the operating system through package os runs there.
package nsbox
