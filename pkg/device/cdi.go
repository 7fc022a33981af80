package device

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/goccy/go-yaml/ast"
	"github.com/goccy/go-yaml/parser"
)

const (
	nvidiaKind = "nvidia.com/gpu"
	regenerate = "write it again with: nvidia-ctk cdi generate"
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
	DeviceNodes []struct{ Path, HostPath string }
	Mounts      []struct{ HostPath, ContainerPath string }
	Hooks       []struct{ Args []string }
}

// cdiCards returns the cards of the last spec for NVIDIA's GPUs, or nil if
// there is none.
func (h Host) cdiCards() ([]card, error) {
	dirs := h.CDIDirs
	if dirs == nil {
		dirs = []string{"/etc/cdi", "/var/run/cdi"}
	}
	for _, dir := range slices.Backward(dirs) {
		for _, entry := range slices.Backward(h.list(dir)) {
			file := path.Join(dir, entry.Name())
			spec, err := h.readSpec(file)
			if err != nil {
				return nil, fmt.Errorf("read the CDI spec %s: %w; %s", file, err, regenerate)
			}
			if spec.Kind == nvidiaKind {
				return h.cardsOf(spec, file), nil
			}
		}
	}
	return nil, nil
}

func (h Host) readSpec(file string) (spec cdiSpec, err error) {
	extension := strings.ToLower(path.Ext(file))
	if !slices.Contains([]string{".json", ".yaml", ".yml"}, extension) {
		return spec, nil
	}
	data, err := fs.ReadFile(h.FS, relative(file))
	if err != nil || !bytes.Contains(data, []byte(nvidiaKind)) { // another vendor's is not ours to judge
		return spec, nil
	}
	data = bytes.ReplaceAll(bytes.TrimPrefix(data, []byte("\ufeff")), []byte("\r\n"), []byte("\n"))
	if extension != ".json" {
		if data, err = yamlToJSON(data); err != nil {
			return spec, err
		}
	}
	return spec, json.Unmarshal(data, &spec)
}

// yamlToJSON makes every scalar a string. It walks the syntax tree itself,
// because the library's decoder would be linked into every sandbox's init.
func yamlToJSON(data []byte) ([]byte, error) {
	file, err := parser.ParseBytes(data, 0)
	if err != nil {
		line, _, _ := strings.Cut(err.Error(), "\n")
		return nil, fmt.Errorf("bad YAML: %s", line)
	}
	var convert func(ast.Node) any
	convert = func(node ast.Node) any {
		switch node := node.(type) {
		case nil, *ast.NullNode:
			return nil
		case *ast.MappingNode:
			mapping := map[string]any{}
			for _, pair := range node.Values {
				mapping[pair.Key.GetToken().Value] = convert(pair.Value)
			}
			return mapping
		case *ast.SequenceNode:
			var list []any
			for _, item := range node.Values {
				list = append(list, convert(item))
			}
			return list
		}
		return node.GetToken().Value
	}
	var value any
	for _, document := range file.Docs {
		if value == nil {
			value = convert(document.Body)
		}
	}
	return json.Marshal(value)
}

// cardsOf returns the devices that are named by a number, or else the one
// named "all", as on WSL. The rest are other names for the same cards.
func (h Host) cardsOf(spec cdiSpec, file string) (cards []card) {
	common, commonErr := h.applyEdits(spec.ContainerEdits)
	common.Links = appendNew(h.aliases(common.Files), common.Links...)
	common.Files = append(common.Files, h.nvidiaModules()...)
	add := func(name string) bool {
		i := slices.IndexFunc(spec.Devices, func(device cdiDevice) bool { return device.Name == name })
		if i < 0 {
			return false
		}
		set, err := h.applyEdits(spec.Devices[i].ContainerEdits)
		set.add(common)
		if err = cmp.Or(err, commonErr); err != nil {
			err = fmt.Errorf("the CDI spec %s is out of date: %w; %s", file, err, regenerate)
		}
		cards = append(cards, card{set, err})
		return true
	}
	for number := 0; add(strconv.Itoa(number)); {
		number++
	}
	if cards == nil {
		add("all")
	}
	return cards
}

// applyEdits runs no hook, for those are host programs that would work on the
// sandbox's root. It reads the links that they would make from their arguments.
func (h Host) applyEdits(edits cdiEdits) (set Set, err error) {
	set.Env = edits.Env
	for _, node := range edits.DeviceNodes {
		source := cmp.Or(node.HostPath, node.Path)
		if !h.exists(source) {
			return set, fmt.Errorf("%s is missing", source)
		}
		if !strings.HasPrefix(node.Path, "/dev/dri/card") && node.Path != "/dev/nvidia-modeset" {
			set.Nodes = append(set.Nodes, Path{source, path.Join("/", node.Path)})
		}
	}
	for _, mount := range edits.Mounts {
		info, err := fs.Stat(h.FS, relative(mount.HostPath))
		switch {
		case strings.HasSuffix(mount.HostPath, "/socket"): // of a daemon on the host, running or not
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
