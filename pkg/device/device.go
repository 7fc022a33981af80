// Package device finds a host's GPUs, and plans what a sandbox needs to use them.
// It only reads the host's tree, so a fixture can stand in for that.
package device

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"
)

// A Path is a file of the host, and where it appears in the sandbox.
type Path struct{ Source, Target string }

// A Link is a symbolic link at Target that holds To.
type Link struct{ Target, To string }

// A Set is what one or more cards need.
type Set struct {
	Nodes []Path

	// Files are the driver's libraries, tools and data, and parts of /sys.
	Files []Path
	Links []Link
	Env   []string
}

func (s *Set) add(other Set) {
	s.Nodes = appendNew(s.Nodes, other.Nodes...)
	s.Files = appendNew(s.Files, other.Files...)
	s.Links = appendNew(s.Links, other.Links...)
	s.Env = appendNew(s.Env, other.Env...)
}

func appendNew[T comparable](list []T, items ...T) []T {
	for _, item := range items {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

type card struct {
	Set

	// broken says why the card cannot be used. It still takes its number.
	broken error

	// unnumbered says why it cannot be chosen by its number, though "all" takes it.
	unnumbered error

	// spec is the CDI spec that describes it, if any.
	spec string
}

// A Host is a root directory in which to look for GPUs.
type Host struct {
	FS fs.FS

	// CDIDirs hold Container Device Interface specs, and a later one wins.
	// If nil, they are /etc/cdi and /var/run/cdi.
	CDIDirs []string
}

// Find returns what the selected cards need. The selection is "all", or numbers
// such as "0,1": NVIDIA's cards come first, as nvidia-smi lists them, and then
// the other render nodes of /dev/dri.
func (h Host) Find(selection string) (Set, error) {
	numbers, err := parseSelection(selection)
	if err != nil {
		return Set{}, err
	}
	cards, err := h.cdiCards()
	if err != nil {
		return Set{}, err
	}
	if cards == nil {
		cards = h.nvidiaCards()
	}
	cards = append(cards, h.renderCards()...)
	if len(cards) == 0 {
		return Set{}, errors.New("no such GPU: this host has no NVIDIA card with a loaded driver, and no render node in /dev/dri")
	}
	if numbers == nil {
		for number := range cards {
			cards[number].unnumbered = nil
			numbers = append(numbers, number)
		}
	}
	var set Set
	for _, number := range numbers {
		if number >= len(cards) {
			return Set{}, fmt.Errorf("no such GPU: %d; the highest number on this host is %d", number, len(cards)-1)
		}
		if err := cmp.Or(cards[number].unnumbered, cards[number].broken); err != nil {
			return Set{}, fmt.Errorf("GPU %d: %w", number, err)
		}
		set.add(cards[number].Set)
	}
	return set, nil
}

// parseSelection returns nil for all.
func parseSelection(selection string) (numbers []int, err error) {
	if strings.EqualFold(strings.TrimSpace(selection), "all") {
		return nil, nil
	}
	for field := range strings.SplitSeq(selection, ",") {
		number, err := strconv.ParseUint(strings.TrimSpace(field), 10, 16)
		if err != nil {
			return nil, fmt.Errorf("bad GPU selection %q: give all, or card numbers such as 0,1", selection)
		}
		numbers = append(numbers, int(number))
	}
	return numbers, nil
}

// The methods below take absolute paths, and treat what cannot be read as absent.

func relative(name string) string { return path.Clean("./" + name) }

func (h Host) exists(name string) bool {
	_, err := fs.Stat(h.FS, relative(name))
	return err == nil
}

func (h Host) text(name string) string {
	data, _ := fs.ReadFile(h.FS, relative(name))
	return strings.TrimSpace(string(data))
}

func (h Host) list(dir string) []fs.DirEntry {
	entries, _ := fs.ReadDir(h.FS, relative(dir))
	return entries
}

// follow returns where the link leads, or "" if name is not one.
func (h Host) follow(name string) string {
	to, err := fs.ReadLink(h.FS, relative(name))
	if err != nil || path.IsAbs(to) {
		return to
	}
	return path.Join(path.Dir(name), to)
}

// present returns those of names that exist, each at its own path.
func (h Host) present(names ...string) (paths []Path) {
	for _, name := range names {
		if h.exists(name) {
			paths = append(paths, Path{name, name})
		}
	}
	return paths
}
