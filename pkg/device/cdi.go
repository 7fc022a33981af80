package device

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/nsbox/nsbox/internal/document"
)

const (
	nvidiaKind = "nvidia.com/gpu"
	regenerate = "write it again with: nvidia-ctk cdi generate"

	// maxSpecTokens leaves room for many cards, each with its MIG instances.
	maxSpecTokens = 300_000
)

type cdiSpec struct {
	Kind           string
	ContainerEdits cdiEdits
	Devices        []cdiDevice
}

type cdiDevice struct {
	Name           string
	ContainerEdits cdiEdits
}

type cdiEdits struct {
	Env         []string
	DeviceNodes []struct{ Path, HostPath, Permissions string }
	Mounts      []struct{ HostPath, ContainerPath, Type string }
	Hooks       []struct{ Args []string }
}

// cdiCards returns the cards in the last directory that has specs for NVIDIA's
// GPUs, or nil if none has.
func (h Host) cdiCards() ([]card, error) {
	dirs := h.CDIDirs
	if dirs == nil {
		dirs = []string{"/etc/cdi", "/var/run/cdi"}
	}
	for _, dir := range slices.Backward(dirs) {
		named := map[string]card{}
		for _, entry := range h.list(dir) {
			file := path.Join(dir, entry.Name())
			spec, err := h.readSpec(file)
			if err != nil {
				return nil, fmt.Errorf("read the CDI spec %s: %w; %s", file, err, regenerate)
			}
			if spec.Kind == nvidiaKind {
				h.addCards(named, spec, file)
			}
		}
		if len(named) > 0 {
			return inOrder(named), nil
		}
	}
	return nil, nil
}

func (h Host) readSpec(file string) (spec cdiSpec, err error) {
	if !slices.Contains([]string{".json", ".yaml", ".yml"}, strings.ToLower(path.Ext(file))) {
		return spec, nil
	}
	data, err := fs.ReadFile(h.FS, relative(file))
	if err != nil || !bytes.Contains(bytes.ReplaceAll(document.Plain(data), []byte(`\/`), []byte("/")), []byte(nvidiaKind)) {
		return spec, nil // another vendor's is not ours to judge
	}
	root, err := document.Parse(data, maxSpecTokens)
	if err == nil {
		err = root.Want(document.Mapping)
	}
	if err == nil {
		data, err = json.Marshal(generic(root))
	}
	if err == nil {
		err = json.Unmarshal(data, &spec)
	}
	return spec, err
}

// generic makes every scalar a string.
func generic(n *document.Node) any {
	switch n.Kind {
	case document.Text:
		return n.Text
	case document.List:
		var list []any
		for _, item := range n.Items {
			list = append(list, generic(item))
		}
		return list
	case document.Mapping:
		mapping := map[string]any{}
		for _, item := range n.Items {
			mapping[item.Name] = generic(item)
		}
		return mapping
	default:
		return nil
	}
}

// addCards adds a spec's devices by name. Those that nvidia-ctk calls gpu0 and 0 are the same.
func (h Host) addCards(named map[string]card, spec cdiSpec, file string) {
	common, commonErr := h.applyEdits(spec.ContainerEdits)
	common.Links = appendNew(h.aliases(common.Files), common.Links...)
	common.Files = append(common.Files, h.nvidiaModules()...)
	for _, device := range spec.Devices {
		name := strings.TrimPrefix(device.Name, "gpu")
		if _, err := strconv.ParseUint(name, 10, 8); err != nil && name != "all" {
			continue
		}
		set, err := h.applyEdits(device.ContainerEdits)
		set.Env = slices.Concat(common.Env, set.Env) // a device's own win
		set.add(common)
		if err = cmp.Or(err, commonErr); err != nil {
			err = fmt.Errorf("the CDI spec %s is out of date or unfit: %w; %s", file, err, regenerate)
		}
		if other := named[name].spec; other != "" && other != file {
			err = fmt.Errorf("the CDI specs %s and %s both describe it; remove one", other, file)
		}
		named[name] = card{Set: set, broken: err, spec: file}
	}
}

// inOrder puts each card at its number. Where none has one, as on WSL, "all" is the only card.
func inOrder(named map[string]card) (cards []card) {
	for name, c := range named {
		if number, err := strconv.Atoi(name); err == nil {
			for len(cards) <= number {
				cards = append(cards, card{unnumbered: errors.New("no CDI spec lists it")})
			}
			cards[number] = c
		}
	}
	if cards == nil {
		all := named["all"]
		all.unnumbered = fmt.Errorf("the CDI spec %s numbers no card; give all, or %s", all.spec, regenerate)
		return []card{all}
	}
	return cards
}

// applyEdits runs no hook, for those are host programs that would work on the
// sandbox's root. It reads the links that they would make from their arguments.
func (h Host) applyEdits(edits cdiEdits) (set Set, err error) {
	set.Env = edits.Env
	for _, node := range edits.DeviceNodes {
		source := cmp.Or(node.HostPath, node.Path)
		if node.Path == "" {
			return set, errors.New("a device node has no path")
		}
		if !h.exists(source) {
			return set, fmt.Errorf("%s is missing", source)
		}
		switch access := cmp.Or(node.Permissions, "rw"); {
		case access == "none" || strings.HasPrefix(node.Path, "/dev/dri/card") || node.Path == "/dev/nvidia-modeset":
		case !strings.Contains(access, "r") || !strings.Contains(access, "w"):
			return set, fmt.Errorf("%s has the permissions %.10q, and nsbox can only give rw", source, access)
		default:
			set.Nodes = append(set.Nodes, Path{source, path.Join("/", node.Path)})
		}
	}
	for _, mount := range edits.Mounts {
		info, err := fs.Stat(h.FS, relative(mount.HostPath))
		switch {
		case mount.HostPath == "" || mount.ContainerPath == "":
			return set, errors.New("a mount lacks its hostPath or containerPath")
		case strings.HasSuffix(mount.HostPath, "/socket"): // of a daemon on the host, running or not
		case !slices.Contains([]string{"", "bind", "none"}, mount.Type): // a new file system, which holds no driver
		case err != nil:
			return set, fmt.Errorf("%s is missing", mount.HostPath)
		case info.Mode().IsRegular():
			set.Files = append(set.Files, Path{mount.HostPath, path.Join("/", mount.ContainerPath)})
		}
	}
	for _, hook := range edits.Hooks {
		for _, arg := range hook.Args {
			to, target, isLink := strings.Cut(strings.TrimPrefix(arg, "--link="), "::")
			if isLink && isLibrary(target) && slices.Contains(hook.Args, "create-symlinks") {
				set.Links = append(set.Links, Link{path.Join("/", target), to})
			}
		}
	}
	return set, nil
}
