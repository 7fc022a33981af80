// Package record keeps a private directory for each detached sandbox:
//
//	sandboxes/ID/record.json     its status; the sandbox exists while this does
//	sandboxes/ID/lock            two byte-range locks, described below
//
// The lock on the first byte means that the sandbox lives. Its starter takes it
// before there is a record and hands it to the supervisor, and the kernel drops
// it however they end. No pid has a say in that. The lock on the second byte
// orders those who would remove or restart the sandbox.
package record

import (
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/statedir"
	"github.com/nsbox/nsbox/internal/treestore"
)

// Version is that of every file that [Write] writes.
const Version = 1

// File is the name of a sandbox's record.
const File = "record.json"

// ErrVersion means that a newer nsbox wrote a file.
var ErrVersion = errors.New("another version of nsbox wrote it")

// A Root is the directory that holds all the records.
type Root string

// A Dir is one sandbox's directory.
type Dir string

// OpenRoot returns the caller's root, which need not exist yet.
func OpenRoot() (Root, error) {
	path, err := statedir.Path("sandboxes")
	var stat unix.Stat_t
	// Whoever can write a record decides what restore runs, and what rm ends.
	if err == nil && unix.Stat(path, &stat) == nil && (int(stat.Uid) != os.Geteuid() || stat.Mode&0o022 != 0) {
		err = fmt.Errorf("%s must belong to uid %d and be writable by no other; set NSBOX_STATE_DIR to a directory of your own", path, os.Geteuid())
	}
	return Root(path), err
}

// IDLength is that of a sandbox's id, in hexadecimal digits.
const IDLength = 16

// NameTag is how the ids of sandboxes with this name end, so that a look-up by
// name need not read every record.
func NameTag(name string) string {
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(name))
	return hex.EncodeToString(hash.Sum(nil)[2:])
}

// Random returns n secret bytes, up to 256. Linking crypto/rand would slow every start.
func Random(n int) []byte {
	data := make([]byte, n)
	if err := uninterrupted(func() error { _, err := unix.Getrandom(data, 0); return err }); err != nil {
		panic(os.NewSyscallError("getrandom", err))
	}
	return data
}

// IsID reports whether text is length hexadecimal digits.
func IsID(text string, length int) bool {
	return len(text) == length && strings.Trim(text, "0123456789abcdef") == ""
}

// Dir returns the directory of a valid id.
func (r Root) Dir(id string) Dir { return Dir(string(r) + "/" + id) }

// IDs lists the directories, some of which may have no record.
func (r Root) IDs() ([]string, error) {
	dir, err := os.Open(string(r))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer func() { _ = dir.Close() }()
	names, err := dir.Readdirnames(-1)
	return slices.DeleteFunc(names, func(name string) bool { return !IsID(name, IDLength) }), err
}

// Create makes a directory under a new id, and claims it.
func (r Root) Create(name string) (Dir, *os.File, error) {
	if err := os.MkdirAll(string(r), 0o700); err != nil {
		return "", nil, err
	}
	// Until it is claimed, a sweep would take it for litter.
	guard, err := r.lock(unix.LOCK_SH)
	if err != nil {
		return "", nil, err
	}
	defer func() { _ = guard.Close() }()
	tag := NameTag(name)
	dir := r.Dir(hex.EncodeToString(Random((IDLength-len(tag))/2)) + tag)
	if err := os.Mkdir(string(dir), 0o700); err != nil {
		return "", nil, err
	}
	claim, err := dir.Claim()
	if err != nil {
		return "", nil, errors.Join(err, dir.Remove())
	}
	return dir, claim, nil
}

func (r Root) lock(how int) (*os.File, error) {
	dir, err := os.Open(string(r))
	if err != nil {
		return nil, err
	}
	if err := uninterrupted(func() error { return unix.Flock(int(dir.Fd()), how) }); err != nil {
		_ = dir.Close()
		return nil, &os.PathError{Op: "lock", Path: string(r), Err: err}
	}
	return dir, nil
}

// Sweep removes what an interrupted creation or removal left.
func (r Root) Sweep() error {
	ids, err := r.IDs()
	if len(ids) == 0 {
		return err
	}
	guard, err := r.lock(unix.LOCK_EX)
	if err != nil {
		return err
	}
	litter := slices.DeleteFunc(ids, func(id string) bool {
		// In this order, since a starter lets go only after it has written.
		return r.Dir(id).Live() || !errors.Is(unix.Access(r.Dir(id).Path(File), unix.F_OK), unix.ENOENT)
	})
	_ = guard.Close()
	for _, id := range litter {
		err = errors.Join(err, r.Dir(id).Remove())
	}
	return err
}

// ID returns the sandbox's id.
func (d Dir) ID() string { return filepath.Base(string(d)) }

// Path returns the path of a file in the directory.
func (d Dir) Path(name string) string { return string(d) + "/" + name }

const (
	liveByte = iota
	changeByte
)

// Claim marks the sandbox as live, for as long as any process has the file open.
func (d Dir) Claim() (*os.File, error) { return d.lock(liveByte, unix.F_OFD_SETLK) }

// Exclude waits until no other process is removing or restarting the sandbox,
// and keeps it so until the file is closed.
func (d Dir) Exclude() (*os.File, error) { return d.lock(changeByte, unix.F_OFD_SETLKW) }

func (d Dir) lock(offset int64, command int) (*os.File, error) {
	file, err := os.OpenFile(d.Path("lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	lock := &unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: 1}
	if err := uninterrupted(func() error { return unix.FcntlFlock(file.Fd(), command, lock) }); err != nil {
		_ = file.Close()
		return nil, &os.PathError{Op: "lock", Path: file.Name(), Err: err}
	}
	return file, nil
}

// Live reports whether the sandbox is claimed. In doubt, it is.
func (d Dir) Live() bool {
	fd, err := unix.Open(d.Path("lock"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return !errors.Is(err, unix.ENOENT)
	}
	defer unix.Close(fd)
	lock := &unix.Flock_t{Type: unix.F_WRLCK, Start: liveByte, Len: 1}
	return unix.FcntlFlock(uintptr(fd), unix.F_OFD_GETLK, lock) != nil || lock.Type != unix.F_UNLCK
}

// Remove deletes the directory. The record goes first, so no half is ever seen.
func (d Dir) Remove() error {
	if err := os.Remove(d.Path(File)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return treestore.RemoveAll(string(d))
}

func uninterrupted(call func() error) error {
	for {
		if err := call(); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

type versioned[T any] struct {
	Version int `json:"version"`
	Data    *T  `json:"data"`
}

const draftSuffix = ".new"

// Reserve sets room aside for the next [Write] of an existing file, so that how
// something ended can be recorded on a disk that has filled up since its start.
func Reserve(path string) error {
	const growth = 16 << 10
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	return os.WriteFile(path+draftSuffix, make([]byte, info.Size()+growth), 0o600)
}

// Write replaces a file atomically. With durable, it also survives a power cut.
// Two writers of one path must not overlap.
func Write[T any](path string, value *T, durable bool) error {
	data, err := json.Marshal(versioned[T]{Version, value})
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path+draftSuffix, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	size, err := file.Write(append(data, '\n'))
	if err == nil { // only now, or the room that was reserved would be given away
		err = file.Truncate(int64(size))
	}
	if err == nil && durable {
		err = file.Sync()
	}
	if err = errors.Join(err, file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil || !durable {
		return err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Read fills value from a file that [Write] wrote.
func Read[T any](path string, value *T) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	stored := versioned[T]{Data: value}
	// A field of another type does not keep the version from being read.
	if err = json.Unmarshal(data, &stored); stored.Version != Version && (err == nil || stored.Version != 0) {
		err = ErrVersion
	}
	if err != nil {
		return &os.PathError{Op: "read", Path: path, Err: err}
	}
	return nil
}
