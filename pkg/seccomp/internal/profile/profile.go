// Package profile reads Docker and OCI seccomp profiles and, in the libseccomp
// build, compiles them.
package profile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/nsbox/nsbox/internal/document"
)

// A Profile is the union of the OCI runtime specification's seccomp object and
// the extensions that Docker and Podman make to it.
type Profile struct {
	DefaultAction    string
	DefaultErrnoRet  *uint16
	DefaultErrno     string // Podman's: a name or a number, which overrides DefaultErrnoRet
	Architectures    []string
	ArchMap          []ArchFamily
	Flags            []string
	ListenerPath     string // of use only to SCMP_ACT_NOTIFY, which is refused
	ListenerMetadata string
	Syscalls         []Rule
	Comment          string
}

// An ArchFamily lists the other conventions that one architecture can run.
type ArchFamily struct {
	Architecture     string
	SubArchitectures []string
}

// A Rule gives the action for the named calls when all of Args hold.
type Rule struct {
	Name     string
	Names    []string
	Action   string
	ErrnoRet *uint16
	Errno    string
	Args     []Arg
	Includes Selector
	Excludes Selector
	Comment  string
}

// An Arg compares one argument of a call. For SCMP_CMP_MASKED_EQ, Value is the
// mask and ValueTwo is the result.
type Arg struct {
	Index    uint
	Value    uint64
	ValueTwo uint64
	Op       string
}

// A Selector makes a rule depend on where it runs.
type Selector struct {
	Arches    []string
	Caps      []string
	MinKernel string
}

// A Target is where a filter will run. Its process has no capabilities.
type Target struct {
	Arch   string // as in GOARCH
	Kernel string // as in uname -r

	// Agent admits SCMP_ACT_NOTIFY, which init answers for nsbox's own rules alone.
	Agent bool
}

// Parse reads a profile. An unknown key is an error, since a misspelt "args"
// would turn a narrow rule into a wide one.
func Parse(source []byte) (*Profile, error) {
	switch root, err := document.ParseJSON(source); { // which names the line
	case err != nil:
		return nil, fmt.Errorf("not a Docker or OCI profile: %w", err)
	case root.Kind == document.Null:
		return nil, errors.New("it is empty")
	}
	decoder := json.NewDecoder(bytes.NewReader(document.Plain(source)))
	decoder.DisallowUnknownFields()
	var p Profile
	if err := decoder.Decode(&p); err != nil {
		return nil, fmt.Errorf("not a Docker or OCI profile: %w", err)
	}
	if p.DefaultAction == "" {
		return nil, errors.New("defaultAction is missing")
	}
	return &p, nil
}

// AppliesTo reports whether the rule's includes and excludes select the target.
func (r *Rule) AppliesTo(target Target) (bool, error) {
	if len(r.Includes.Caps) > 0 || slices.Contains(r.Excludes.Arches, target.Arch) {
		return false, nil
	}
	if len(r.Includes.Arches) > 0 && !slices.Contains(r.Includes.Arches, target.Arch) {
		return false, nil
	}
	if r.Excludes.MinKernel != "" {
		if excluded, err := kernelAtLeast(target.Kernel, r.Excludes.MinKernel); excluded || err != nil {
			return false, err
		}
	}
	if r.Includes.MinKernel != "" {
		return kernelAtLeast(target.Kernel, r.Includes.MinKernel)
	}
	return true, nil
}

func kernelAtLeast(release, minimum string) (bool, error) {
	var versions [2][2]int
	for i, text := range []string{release, minimum} {
		if _, err := fmt.Sscanf(text, "%d.%d", &versions[i][0], &versions[i][1]); err != nil {
			return false, fmt.Errorf("kernel version %q is not MAJOR.MINOR", text)
		}
	}
	return slices.Compare(versions[0][:], versions[1][:]) >= 0, nil
}
