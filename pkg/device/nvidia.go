package device

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
)

var (
	libraryDirs = []string{
		"/usr/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu/nvidia/current",
		"/usr/lib/aarch64-linux-gnu", "/usr/lib/aarch64-linux-gnu/nvidia/current",
		"/usr/lib64", "/usr/lib", "/usr/local/nvidia/lib64",
	}
	toolDirs = []string{"/usr/bin", "/usr/local/bin", "/usr/local/nvidia/bin"}
)

// nvidiaCards asks the kernel's driver, which lists cards in PCI order. That is
// nvidia-smi's order too, and need not be that of the nodes.
func (h Host) nvidiaCards() (cards []card) {
	const dir = "/proc/driver/nvidia/gpus"
	for _, entry := range h.list(dir) {
		_, rest, found := strings.Cut(h.text(path.Join(dir, entry.Name(), "information")), "Device Minor:")
		minor, _, _ := strings.Cut(strings.TrimSpace(rest), "\n")
		// A container sees every card listed, but has nodes only for its own.
		if nodes := h.present("/dev/nvidia" + minor); found && nodes != nil {
			c := card{Set: Set{Nodes: nodes}}
			c.add(h.sysfsEntry("/sys/bus/pci/devices/" + entry.Name()))
			cards = append(cards, c)
		}
	}
	if cards == nil {
		return nil
	}
	driver, err := h.nvidiaDriver()
	for i := range cards {
		cards[i].add(driver)
		cards[i].broken = err
	}
	return cards
}

func (h Host) nvidiaDriver() (set Set, err error) {
	// Outside a sandbox, CUDA makes these on first use through a set-uid helper.
	if !h.exists("/dev/nvidiactl") || !h.exists("/dev/nvidia-uvm") {
		return set, errors.New("/dev/nvidiactl or /dev/nvidia-uvm is missing; run: nvidia-modprobe -u -c 0")
	}
	set.Nodes = h.present("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
	version := h.nvidiaVersion()
	for _, dir := range libraryDirs {
		for _, entry := range h.list(dir) {
			if entry.Type().IsRegular() && strings.HasSuffix(entry.Name(), ".so."+version) {
				set.Files = append(set.Files, h.present(path.Join(dir, entry.Name()))...)
			}
		}
	}
	if set.Files == nil {
		return set, errors.New("no libraries of NVIDIA driver " + version + " were found; install them, " +
			"or describe them with: nvidia-ctk cdi generate --output /etc/cdi/nvidia.yaml")
	}
	set.Links = h.aliases(set.Files)
	for _, dir := range toolDirs {
		set.Files = append(set.Files, h.present(dir+"/nvidia-smi")...)
	}
	set.Files = append(set.Files, h.nvidiaModules()...)
	return set, nil
}

// nvidiaModules are where the libraries look to see that the driver is loaded.
func (h Host) nvidiaModules() []Path {
	return h.present("/sys/module/nvidia", "/sys/module/nvidia_uvm")
}

func (h Host) nvidiaVersion() string {
	for word := range strings.FieldsSeq(h.text("/proc/driver/nvidia/version")) {
		if strings.Contains(word, ".") && strings.Trim(word, "0123456789.") == "" {
			return word
		}
	}
	return "of unknown version"
}

// aliases finds the other names, such as libcuda.so.1, by which programs ask
// for the libraries among files.
func (h Host) aliases(files []Path) (links []Link) {
	var dirs []string
	for _, file := range files {
		if isLibrary(file.Target) {
			dirs = appendNew(dirs, path.Dir(file.Source))
		}
	}
	for _, dir := range dirs {
		for _, entry := range h.list(dir) {
			if entry.Type() != fs.ModeSymlink {
				continue
			}
			const maxHops = 4
			to := path.Join(dir, entry.Name())
			for hops := 0; hops < maxHops && to != ""; hops++ {
				to = h.follow(to)
				if i := slices.IndexFunc(files, func(file Path) bool { return file.Source == to }); i >= 0 {
					target := files[i].Target
					links = append(links, Link{path.Join(path.Dir(target), entry.Name()), path.Base(target)})
					break
				}
			}
		}
	}
	return links
}

func isLibrary(name string) bool {
	base := path.Base(name)
	return strings.HasPrefix(base, "lib") && (strings.HasSuffix(base, ".so") || strings.Contains(base, ".so."))
}
