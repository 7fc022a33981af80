//go:build linux && cgo && libseccomp

package profile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// LibraryVersion returns the version of the linked libseccomp.
func LibraryVersion() string {
	major, minor, micro := libseccomp.GetLibraryVersion()
	return fmt.Sprintf("%d.%d.%d", major, minor, micro)
}

// A verdict is one rule's say on one call.
type verdict struct {
	action     libseccomp.ScmpAction
	conditions []libseccomp.ScmpCondition
}

// Compile returns the profile as an array of struct sock_filter.
func (p *Profile) Compile(target Target) ([]byte, error) {
	fallback, err := parseAction(p.DefaultAction, p.DefaultErrno, p.DefaultErrnoRet)
	if err != nil {
		return nil, fmt.Errorf("defaultAction: %w", err)
	}
	verdicts := map[libseccomp.ScmpSyscall][]verdict{}
	for i, rule := range p.Syscalls {
		if err := rule.collect(verdicts, target, fallback); err != nil {
			return nil, fmt.Errorf("syscalls[%d]: %w", i, err)
		}
	}

	filter, err := libseccomp.NewFilter(fallback)
	if err != nil {
		return nil, err
	}
	defer filter.Release()
	const binaryTree = 2
	err = errors.Join(p.setArchitectures(filter, target),
		filter.SetBadArchAction(libseccomp.ActKillProcess), filter.SetOptimize(binaryTree))
	if err != nil {
		return nil, err
	}
	newest := libseccomp.ScmpSyscall(0)
	for _, call := range slices.Sorted(maps.Keys(verdicts)) {
		if err := addRules(filter, call, verdicts[call], fallback); err != nil {
			name, _ := call.GetName()
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		newest = call
	}

	program, err := export(filter)
	if err != nil {
		return nil, err
	}
	if fallback == libseccomp.ActErrno.SetReturnCode(int16(unix.EPERM)) {
		program = append(enosysAbove(newest), program...)
	}
	if n := len(program) / unix.SizeofSockFilter; n > unix.BPF_MAXINSNS {
		return nil, fmt.Errorf("compiles to %d instructions, and the kernel takes %d", n, unix.BPF_MAXINSNS)
	}
	return program, nil
}

func (r *Rule) collect(verdicts map[libseccomp.ScmpSyscall][]verdict, target Target, fallback libseccomp.ScmpAction) error {
	action, err := parseAction(r.Action, r.Errno, r.ErrnoRet)
	if err != nil && (action != libseccomp.ActNotify || !target.Agent) {
		return err
	}
	alternatives, err := parseArgs(r.Args)
	if err != nil {
		return err
	}
	names := r.Names
	if r.Name != "" {
		names = append([]string{r.Name}, names...)
	}
	if len(names) == 0 {
		return errors.New("it names no call")
	}
	if applies, err := r.AppliesTo(target); !applies {
		return err
	}
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		if name == "" || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_") != "" {
			return fmt.Errorf("%.80q is not the name of one call", name)
		}
		call, err := libseccomp.GetSyscallFromName(name)
		if err != nil {
			// Profiles name calls newer than the library. Leaving one to the
			// default is safe unless the default would run it.
			if permits(fallback) && !permits(action) {
				return fmt.Errorf("cannot refuse %q: libseccomp %s does not know that call", name, LibraryVersion())
			}
			continue
		}
		for _, conditions := range alternatives {
			verdicts[call] = append(verdicts[call], verdict{action, conditions})
		}
	}
	return nil
}

func addRules(filter *libseccomp.ScmpFilter, call libseccomp.ScmpSyscall, verdicts []verdict, fallback libseccomp.ScmpAction) error {
	// libseccomp silently drops a call's other rules in favour of an
	// unconditional one. That must never drop a refusal.
	always := func(permit bool) int {
		return slices.IndexFunc(verdicts, func(v verdict) bool { return v.conditions == nil && permits(v.action) == permit })
	}
	refuses := func(v verdict) bool { return !permits(v.action) }
	overrides := func(v verdict) bool { return v.conditions == nil && permits(v.action) && v.action != fallback }
	if i := always(false); i >= 0 && (verdicts[i].action != fallback || always(true) >= 0) {
		verdicts = verdicts[i : i+1]
	} else if slices.ContainsFunc(verdicts, overrides) && slices.ContainsFunc(verdicts, refuses) {
		return errors.New("allowed outright and also refused for some arguments; allow only the arguments that may pass")
	}
	for _, v := range verdicts {
		if v.action == fallback {
			continue
		}
		if err := filter.AddRuleConditional(call, v.action, v.conditions); err != nil {
			return err
		}
	}
	return nil
}

func permits(action libseccomp.ScmpAction) bool {
	return action == libseccomp.ActAllow || action == libseccomp.ActLog
}

var actions = map[string]libseccomp.ScmpAction{
	"SCMP_ACT_ALLOW":        libseccomp.ActAllow,
	"SCMP_ACT_LOG":          libseccomp.ActLog,
	"SCMP_ACT_ERRNO":        libseccomp.ActErrno,
	"SCMP_ACT_TRACE":        libseccomp.ActTrace,
	"SCMP_ACT_TRAP":         libseccomp.ActTrap,
	"SCMP_ACT_KILL":         libseccomp.ActKillThread,
	"SCMP_ACT_KILL_THREAD":  libseccomp.ActKillThread,
	"SCMP_ACT_KILL_PROCESS": libseccomp.ActKillProcess,
}

func parseAction(name, errno string, errnoRet *uint16) (libseccomp.ScmpAction, error) {
	action, known := actions[strings.ToUpper(name)]
	switch {
	case strings.EqualFold(name, "SCMP_ACT_NOTIFY"):
		return libseccomp.ActNotify, errors.New("SCMP_ACT_NOTIFY is not supported: nsbox runs no seccomp agent")
	case !known:
		return 0, fmt.Errorf("unknown action %q", name)
	case action == libseccomp.ActErrno || action == libseccomp.ActTrace:
		code, err := parseErrno(errno, errnoRet)
		return action.SetReturnCode(int16(code)), err
	case errno != "" || errnoRet != nil && *errnoRet != 0:
		return 0, fmt.Errorf("%s returns no errno; remove that, or use SCMP_ACT_ERRNO", name)
	}
	return action, nil
}

func parseErrno(errno string, errnoRet *uint16) (unix.Errno, error) {
	switch number, err := strconv.ParseUint(errno, 10, 16); {
	case err == nil:
		return unix.Errno(number), nil
	case errno == "" && errnoRet != nil:
		return unix.Errno(*errnoRet), nil
	case errno == "":
		return unix.EPERM, nil
	}
	name := strings.ToUpper(errno)
	for code := unix.EPERM; code <= unix.EHWPOISON; code++ {
		if unix.ErrnoName(code) == name {
			return code, nil
		}
	}
	// ErrnoName gives one name for each number.
	synonyms := map[string]unix.Errno{"EOPNOTSUPP": unix.EOPNOTSUPP, "EWOULDBLOCK": unix.EWOULDBLOCK, "EDEADLOCK": unix.EDEADLOCK}
	if code, ok := synonyms[name]; ok {
		return code, nil
	}
	return 0, fmt.Errorf("unknown errno %.40q", errno)
}

var operators = map[string]libseccomp.ScmpCompareOp{
	"SCMP_CMP_NE":        libseccomp.CompareNotEqual,
	"SCMP_CMP_LT":        libseccomp.CompareLess,
	"SCMP_CMP_LE":        libseccomp.CompareLessOrEqual,
	"SCMP_CMP_EQ":        libseccomp.CompareEqual,
	"SCMP_CMP_GE":        libseccomp.CompareGreaterEqual,
	"SCMP_CMP_GT":        libseccomp.CompareGreater,
	"SCMP_CMP_MASKED_EQ": libseccomp.CompareMaskedEqual,
}

// parseArgs returns sets of conditions, any one of which selects the rule. As in
// runc and crun, a rule that compares an argument twice lists alternatives.
func parseArgs(args []Arg) ([][]libseccomp.ScmpCondition, error) {
	var conditions []libseccomp.ScmpCondition
	compared := map[uint]bool{}
	for _, arg := range args {
		operator, ok := operators[strings.ToUpper(arg.Op)]
		if !ok {
			return nil, fmt.Errorf("unknown op %q", arg.Op)
		}
		condition, err := libseccomp.MakeCondition(arg.Index, operator, arg.Value, arg.ValueTwo)
		if err != nil {
			return nil, err
		}
		conditions = append(conditions, condition)
		compared[arg.Index] = true
	}
	if len(compared) < len(args) {
		return slices.Collect(slices.Chunk(conditions, 1)), nil
	}
	return [][]libseccomp.ScmpCondition{conditions}, nil
}

// setArchitectures leaves the filter with the target's architecture, and those
// of the profile's that the target can also run.
func (p *Profile) setArchitectures(filter *libseccomp.ScmpFilter, target Target) error {
	primary, err := libseccomp.GetArchFromString(target.Arch)
	if err != nil {
		return err
	}
	if err := errors.Join(filter.RemoveArch(libseccomp.ArchNative), filter.AddArch(primary)); err != nil {
		return err
	}
	listed := slices.Clone(p.Architectures)
	for _, family := range p.ArchMap {
		if arch, _ := parseArch(family.Architecture); arch == primary {
			listed = append(listed, family.SubArchitectures...)
		}
	}
	secondary := map[string][]libseccomp.ScmpArch{
		"amd64": {libseccomp.ArchX86, libseccomp.ArchX32},
		"arm64": {libseccomp.ArchARM},
	}
	for _, name := range listed {
		arch, err := parseArch(name)
		if err == nil && slices.Contains(secondary[target.Arch], arch) {
			if err := filter.AddArch(arch); err != nil {
				return err
			}
		}
	}
	return nil
}

func parseArch(name string) (libseccomp.ScmpArch, error) {
	return libseccomp.GetArchFromString(strings.TrimPrefix(strings.ToUpper(name), "SCMP_ARCH_"))
}

// export goes through a file because ExportBPFMem needs libseccomp 2.6.
func export(filter *libseccomp.ScmpFilter) ([]byte, error) {
	fd, err := unix.MemfdCreate("seccomp", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "seccomp")
	defer file.Close()
	if err := filter.ExportBPF(file); err != nil {
		return nil, err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	return io.ReadAll(file)
}

// enosysAbove returns a prefix that answers ENOSYS to calls newer than any in
// the profile. The C library falls back on ENOSYS, but gives up on EPERM.
func enosysAbove(newest libseccomp.ScmpSyscall) []byte {
	// Numbers in this range mean the same call on every architecture.
	const firstShared, lastShared = 424, 1023
	prefix, _ := binary.Append(nil, binary.NativeEndian, []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 0},
		{Code: unix.BPF_JMP | unix.BPF_JGT | unix.BPF_K, K: lastShared, Jt: 2},
		{Code: unix.BPF_JMP | unix.BPF_JGE | unix.BPF_K, K: uint32(max(newest+1, firstShared)), Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)},
	})
	return prefix
}
