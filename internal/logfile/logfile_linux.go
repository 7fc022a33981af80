// Package logfile keeps the newest part of a stream in numbered files, in a
// directory that a hostile program may be able to write to.
//
// File N holds the bytes from offset (N-1)*Size on, so no file is ever renamed
// and an offset keeps its meaning. No link is followed, no file that is already
// there is written to, and only regular files are read.
package logfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Kept is how many files a log keeps.
const Kept = 4

// A Log names the files Dir/Prefix_0001.log and so on.
type Log struct {
	// Dir is an absolute path without links. Its last part is made on demand.
	Dir    string
	Prefix string
	Size   int64
}

func (l Log) name(number int64) string { return fmt.Sprintf("%s_%04d.log", l.Prefix, number) }

// A directory is a Log's, open. Root gives what it makes to uid and gid.
type directory struct {
	*os.File
	fd, uid, gid int
}

func (l Log) open(create bool) (*directory, error) {
	dir, err := openDirectory(l.Dir, create)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: l.Dir, Err: err}
	}
	return dir, nil
}

func openDirectory(path string, create bool) (*directory, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	parent, err := unix.Openat2(unix.AT_FDCWD, filepath.Dir(path), how)
	if err != nil {
		return nil, err
	}
	defer unix.Close(parent)
	name := filepath.Base(path)
	made := false
	if create {
		err := unix.Mkdirat(parent, name, 0o755)
		if made = err == nil; !made && !errors.Is(err, unix.EEXIST) {
			return nil, err
		}
	}
	fd, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	dir := &directory{File: os.NewFile(uintptr(fd), path), fd: fd, uid: -1, gid: -1}
	if os.Geteuid() == 0 {
		if err := dir.actForOwner(parent, made); err != nil {
			_ = dir.Close()
			return nil, err
		}
	}
	return dir, nil
}

// actForOwner keeps root to what the parent's owner could do itself.
func (d *directory) actForOwner(parent int, made bool) error {
	var stat unix.Stat_t
	if err := unix.Fstat(parent, &stat); err != nil {
		return err
	}
	d.uid, d.gid = int(stat.Uid), int(stat.Gid)
	// If it is not empty, another has taken the place of the one that we made.
	if made && d.empty() {
		return d.Chown(d.uid, d.gid)
	}
	if err := unix.Fstat(d.fd, &stat); err != nil {
		return err
	}
	if int(stat.Uid) != d.uid {
		return errors.New("it has another owner than its parent")
	}
	return nil
}

func (d *directory) empty() bool {
	_, err := d.Readdirnames(1)
	return errors.Is(err, io.EOF)
}

// numbers calls visit for each of the log's files, in no order.
func (l Log) numbers(dir *directory, visit func(int64)) error {
	const batch, numberBits = 1024, 32
	for {
		names, err := dir.Readdirnames(batch)
		for _, name := range names {
			if digits, ok := strings.CutPrefix(name, l.Prefix+"_"); ok {
				if n, err := strconv.ParseInt(strings.TrimSuffix(digits, ".log"), 10, numberBits); err == nil && n > 0 && name == l.name(n) {
					visit(n)
				}
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// A Writer appends to a log. It drops what it cannot write, since a full disk
// should not end the program, and Close reports that.
type Writer struct {
	log          Log
	file         *os.File
	number, room int64
	err          error
}

// Create starts a new file after those that the log has.
func (l Log) Create() (*Writer, error) {
	dir, err := l.open(true)
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	w := &Writer{log: l}
	if err := l.numbers(dir, func(n int64) { w.number = max(w.number, n) }); err != nil {
		return nil, err
	}
	return w, w.rotate()
}

// rotate opens the directory anew, in case the workload has removed it.
func (w *Writer) rotate() error {
	if w.file != nil {
		_ = w.file.Close()
	}
	w.file, w.number, w.room = nil, w.number+1, w.log.Size
	dir, err := w.log.open(true)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()
	name := w.log.name(w.number)
	if w.number > Kept {
		_ = unix.Unlinkat(dir.fd, w.log.name(w.number-Kept), 0)
	}
	_ = unix.Unlinkat(dir.fd, name, 0)
	fd, err := unix.Openat(dir.fd, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &os.PathError{Op: "create", Path: filepath.Join(w.log.Dir, name), Err: err}
	}
	w.file = os.NewFile(uintptr(fd), filepath.Join(w.log.Dir, name))
	return w.file.Chown(dir.uid, dir.gid)
}

func (w *Writer) Write(data []byte) (int, error) {
	for rest := data; len(rest) > 0; {
		if w.room == 0 || w.deleted() {
			w.note(w.rotate())
		}
		part := rest[:min(int64(len(rest)), w.room)]
		if w.file != nil {
			_, err := w.file.Write(part)
			w.note(err)
		}
		rest, w.room = rest[len(part):], w.room-int64(len(part))
	}
	return len(data), nil
}

// deleted reports whether the open file has lost its name, as to a git clean.
func (w *Writer) deleted() bool {
	var stat unix.Stat_t
	return w.file != nil && unix.Fstat(int(w.file.Fd()), &stat) == nil && stat.Nlink == 0
}

func (w *Writer) note(err error) {
	if w.err == nil {
		w.err = err
	}
}

// Close returns the first error that made the writer drop anything.
func (w *Writer) Close() error {
	if w.file != nil {
		w.note(w.file.Close())
	}
	return w.err
}

// Discard closes the writer and removes the file that it last made.
func (w *Writer) Discard() {
	_ = w.Close()
	if dir, err := w.log.open(false); err == nil {
		_ = unix.Unlinkat(dir.fd, w.log.name(w.number), 0)
		_ = dir.Close()
	}
}

// Read reads from offset or, where that part is gone, from the next that is
// kept. It returns the offset to go on from, and no bytes at the end of the log.
func (l Log) Read(buffer []byte, offset int64) (n int, next int64, err error) {
	dir, err := l.open(false)
	if errors.Is(err, unix.ENOENT) {
		return 0, offset, nil
	}
	if err != nil {
		return 0, offset, err
	}
	defer func() { _ = dir.Close() }()
	for {
		number, within := offset/l.Size+1, offset%l.Size
		// Sought first: once a later file exists, this one is complete.
		later, err := l.after(dir, number)
		if err != nil {
			return 0, offset, err
		}
		n, err := dir.readAt(l.name(number), buffer[:min(int64(len(buffer)), l.Size-within)], within)
		if n > 0 || err != nil || later == 0 {
			return n, offset + int64(n), err
		}
		offset = (later - 1) * l.Size
	}
}

// after returns the number of the next file, or 0 if there is none.
func (l Log) after(dir *directory, number int64) (later int64, err error) {
	exists := func(n int64) bool {
		return unix.Fstatat(dir.fd, l.name(n), new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW) == nil
	}
	if exists(number + 1) {
		return number + 1, nil
	}
	if exists(number) {
		return 0, nil
	}
	if _, err := dir.Seek(0, io.SeekStart); err != nil {
		return 0, err
	}
	err = l.numbers(dir, func(n int64) {
		if n > number && (later == 0 || n < later) {
			later = n
		}
	})
	return later, err
}

// readAt reads nothing from what the writer cannot have made.
func (d *directory) readAt(name string, buffer []byte, offset int64) (int, error) {
	fd, err := unix.Openat(d.fd, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err == unix.ENOENT || err == unix.ELOOP || err == unix.ENXIO {
		return 0, nil
	}
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: filepath.Join(d.Name(), name), Err: err}
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || d.uid >= 0 && int(stat.Uid) != d.uid {
		return 0, err
	}
	n, err := unix.Pread(fd, buffer, offset)
	return max(n, 0), err
}
