package mount

import (
	"path"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/spawn"
	"github.com/nsbox/nsbox/pkg/rootfs"
)

// A Script is the start of a plan as bare system calls, which can run while init
// is still starting. [Build] does the rest.
//
// It goes by path, so it stops at the first op that shows a user's tree, or whose
// target lies anywhere but in directories that it has just made. It runs in the
// new root: targets are relative, and absolute paths still mean the host's.
type Script struct {
	*spawn.Process
	plan rootfs.Plan

	// firstSteps has the index of each op's first step, and then of the end.
	firstSteps []int

	made map[string]rootfs.Kind
}

// NewScript adds what it can of plan to a process that has no descriptor open.
func NewScript(process *spawn.Process, plan rootfs.Plan) *Script {
	s := &Script{process, plan, []int{process.Len()}, make(map[string]rootfs.Kind, 2*len(plan))}
	for _, op := range plan {
		if !s.add(op) {
			break
		}
		s.firstSteps = append(s.firstSteps, s.Len())
	}
	return s
}

// Done returns how many ops were carried out, given the process's failure or nil.
// An op that failed before it changed anything is left for Build to skip or explain.
func (s *Script) Done(failure *spawn.Error) (ops int, err error) {
	if failure == nil {
		return len(s.firstSteps) - 1, nil
	}
	ops, untouched := slices.BinarySearch(s.firstSteps, failure.Index)
	switch {
	case failure.Step != "" || failure.Errno == unix.ECANCELED:
		return 0, failure
	case untouched && failure.Stopped:
		return ops, nil
	case !untouched:
		ops--
	}
	return 0, describe(s.plan[ops], failure.Errno)
}

const here = spawn.WorkingDirectory

func (s *Script) call(trap uintptr, args ...uintptr) { s.Call("", trap, args...) }

// add reports whether op can be scripted, and if so adds its steps.
func (s *Script) add(op rootfs.Op) bool {
	switch {
	case op.Target == "/" && op.Kind == rootfs.Tmpfs:
		s.mountNew(s.String("/"), "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, tmpfsOptions(op))
		s.call(unix.SYS_CHDIR, s.String(onTopOfRoot))
		s.made["/"] = op.Kind
	case s.made[path.Dir(op.Target)] == rootfs.Proc:
		return s.cover(op)
	case !s.isFree(op.Target):
		return false
	case op.Kind == rootfs.Dir:
		s.mkdir(op, op.Mode)
	case op.Kind == rootfs.File:
		s.place(op)
		s.WriteFile("", op.Target[1:], unix.O_CREAT|unix.O_EXCL, uintptr(op.Mode), op.Data)
	case op.Kind == rootfs.Symlink:
		s.call(unix.SYS_SYMLINKAT, s.String(op.Data), here, s.place(op))
	case op.Kind == rootfs.Tmpfs:
		s.mountNew(s.mkdir(op, 0o755), "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, tmpfsOptions(op))
	case op.Kind == rootfs.Devpts:
		s.mountNew(s.mkdir(op, 0o755), "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, devptsOptions())
	case op.Kind == rootfs.Proc:
		s.call(unix.SYS_MOUNT, s.String(ownProc), s.mkdir(op, 0o755), 0, unix.MS_BIND)
	case op.Kind == rootfs.Device && op.Tree == 0 && !op.Resolved:
		op.IsFile = true
		s.bind(op, device)
	case op.Kind == rootfs.Bind && op.Tree == 0 && !op.Resolved && !op.Writable:
		s.bind(op, readOnly)
	default:
		return false
	}
	return true
}

// isFree reports whether name is unused, and only our own directories lead to it.
func (s *Script) isFree(name string) bool {
	for at := name; ; at = path.Dir(at) {
		if kind, exists := s.made[at]; exists || at == "/" {
			return exists && at != name && (kind == rootfs.Dir || kind == rootfs.Tmpfs)
		}
	}
}

// place makes the directories that lead to op's target, and returns that as an argument.
func (s *Script) place(op rootfs.Op) uintptr {
	parent := path.Dir(op.Target)
	if _, exists := s.made[parent]; !exists {
		s.mkdir(rootfs.Op{Kind: rootfs.Dir, Target: parent}, 0o755)
	}
	s.made[op.Target] = op.Kind
	return s.String(op.Target[1:])
}

func (s *Script) mkdir(op rootfs.Op, mode uint32) uintptr {
	target := s.place(op)
	s.call(unix.SYS_MKDIRAT, here, target, uintptr(mode))
	return target
}

func (s *Script) mountNew(target uintptr, kind string, flags uintptr, options []string) {
	var text strings.Builder
	for pair := range slices.Chunk(options, 2) {
		text.WriteString(pair[0] + "=" + pair[1] + ",")
	}
	name := s.String(kind)
	s.call(unix.SYS_MOUNT, name, target, name, flags, s.String(text.String()))
}

// look checks that a source is in reach, before anything is made for it.
func (s *Script) look(path string) uintptr {
	source := s.String(path)
	s.call(unix.SYS_FACCESSAT2, here, source, unix.F_OK, unix.AT_EACCESS)
	return source
}

func (s *Script) bind(op rootfs.Op, attributes uint64) {
	var source, target uintptr
	if op.IsFile {
		source, target = s.look(op.Source), s.place(op)
		s.call(unix.SYS_MKNODAT, here, target, unix.S_IFREG|0o644)
	} else {
		source, target = s.look(op.Source+"/"), s.mkdir(op, 0o755)
	}
	s.call(unix.SYS_MOUNT, source, target, 0, unix.MS_BIND|unix.MS_REC)
	s.restrict(target, attributes)
}

func (s *Script) restrict(target uintptr, attributes uint64) {
	attr := restriction(attributes)
	s.call(unix.SYS_MOUNT_SETATTR, here, target, unix.AT_RECURSIVE, spawn.Pointer(s.Process, attr), unsafe.Sizeof(*attr))
}

// cover mounts over an entry of /proc, which a kernel may lack.
func (s *Script) cover(op rootfs.Op) bool {
	target := s.String(op.Target[1:])
	switch {
	case op.Kind == rootfs.Protect:
		s.call(unix.SYS_MOUNT, target, target, 0, unix.MS_BIND)
		s.Tolerate(unix.ENOENT)
		s.restrict(target, readOnly)
	case op.Kind == rootfs.Mask && op.IsFile:
		s.call(unix.SYS_MOUNT, s.look("/dev/null"), target, 0, unix.MS_BIND)
		s.Tolerate(unix.ENOENT)
		s.restrict(target, device)
	case op.Kind == rootfs.Mask:
		s.mountNew(target, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_RDONLY, []string{"mode", "555"})
	default:
		return false
	}
	s.Tolerate(unix.ENOENT)
	return true
}
