package unpack

import (
	"errors"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

func opened(fd int, err error) (directory, error) {
	if err != nil {
		return directory{}, err
	}
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil {
		unix.Close(fd)
		return directory{}, err
	}
	return directory{fd, st.Ino}, nil
}

// openSub opens one name. It fails with ENOTDIR on a link.
func openSub(parent directory, name string) (directory, error) {
	return opened(unix.Openat(parent.fd, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0))
}

func (r *Root) forgetLast() {
	if r.lastName != "" {
		unix.Close(r.last.fd)
		r.lastName = ""
	}
}

// parent opens an entry's directory, which stays open until forgetLast.
func (r *Root) parent(dir string) (directory, error) {
	if dir != r.lastName {
		r.forgetLast()
		found, err := r.resolve(dir, true)
		if err != nil {
			return found, err
		}
		r.last, r.lastName = found, dir
	}
	return r.last, nil
}

// resolve opens a directory one name at a time, following links as a process
// whose root this is would. The kernel is never given a link or a ".." to
// follow. With create, missing directories are made, and all on the way count
// as the current layer's.
func (r *Root) resolve(dir string, create bool) (directory, error) {
	top, err := openSub(directory{fd: int(r.file.Fd())}, ".")
	if err != nil {
		return top, err
	}
	chain := []directory{top}
	unwind := func(length int) {
		for ; len(chain) > length; chain = chain[:len(chain)-1] {
			unix.Close(chain[len(chain)-1].fd)
		}
	}
	defer unwind(0)

	for links := 0; dir != ""; {
		var name string
		switch name, dir, _ = strings.Cut(dir, "/"); name {
		case "", ".":
			continue
		case "..":
			unwind(max(len(chain)-1, 1))
			continue
		}
		if len(chain) > maxDepth {
			return top, unix.ENAMETOOLONG
		}
		here := chain[len(chain)-1]
		next, err := r.step(here, name, create)
		if err == nil {
			chain = append(chain, next)
			continue
		}
		n, errLink := unix.Readlinkat(here.fd, name, r.buffer[:unix.PathMax])
		if errLink != nil {
			return top, err
		}
		if links++; links > maxLinks {
			return top, unix.ELOOP
		}
		if dir = string(r.buffer[:n]) + "/" + dir; dir[0] == '/' {
			unwind(1)
		}
	}
	found := chain[len(chain)-1]
	chain = chain[:len(chain)-1]
	return found, nil
}

func (r *Root) step(here directory, name string, create bool) (directory, error) {
	if err := r.count(); err != nil {
		return here, err
	}
	next, err := openSub(here, name)
	if create && errors.Is(err, unix.ENOENT) {
		if err = r.charge(0); err == nil {
			err = r.makeDir(here, name, 0o755, time.Time{})
		}
		if err == nil {
			next, err = openSub(here, name)
		}
	}
	if create && err == nil {
		r.made[dirent{here.inode, name}] = true
	}
	return next, err
}

// count bounds the work that links can multiply.
func (r *Root) count() error {
	const stepsPerEntry = 16
	if r.steps++; r.steps > stepsPerEntry*r.limits.Entries {
		return errors.New("the image's links take too many steps to resolve")
	}
	return nil
}
