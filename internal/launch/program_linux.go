package launch

import (
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

var program struct {
	sync.Mutex
	file   *os.File // nil for this process's own executable
	sealed *os.File
}

// SetProgram makes the executable at path serve as init, in place of this one.
// It stays that file even if the path is later replaced.
func SetProgram(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	program.Lock()
	defer program.Unlock()
	program.file, program.sealed = file, nil
	return nil
}

// programLink returns the link in /proc to init's executable.
func programLink() string {
	if program.file == nil {
		return "/proc/self/exe"
	}
	return FDPath(int(program.file.Fd()))
}

// programPath returns the path of init's executable, if that still leads to it.
// Run by its path, it lies on a mount of the sandbox's own, which init then
// makes non-executable.
func programPath() (path string, ok bool) {
	program.Lock()
	link := programLink()
	program.Unlock()
	path, err := os.Readlink(link)
	var running, onDisk unix.Stat_t
	ok = err == nil && unix.Stat(link, &running) == nil && unix.Stat(path, &onDisk) == nil &&
		running.Dev == onDisk.Dev && running.Ino == onDisk.Ino
	return path, ok
}

// sealedProgram returns a copy of init's executable that nobody can change.
func sealedProgram() (int, error) {
	program.Lock()
	defer program.Unlock()
	if program.sealed == nil {
		sealed, err := seal(programLink())
		if err != nil {
			return -1, &Error{Step: "copy init's executable", Err: err}
		}
		program.sealed = sealed
	}
	return int(program.sealed.Fd()), nil
}

func seal(path string) (*os.File, error) {
	source, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = source.Close() }()
	fd, err := unix.MemfdCreate("nsbox-init", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "nsbox-init")
	if _, err = io.Copy(file, source); err == nil {
		// Since Linux 6.3, this also fixes the mode.
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_EXEC)
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return file, nil
}
