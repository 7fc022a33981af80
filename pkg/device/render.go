package device

import (
	"path"
	"strings"
)

// renderCards returns the render nodes of cards that NVIDIA's driver does not
// run. Card nodes stay out, because they control the host's displays.
func (h Host) renderCards() (cards []card) {
	for _, entry := range h.list("/dev/dri") {
		if !strings.HasPrefix(entry.Name(), "renderD") {
			continue
		}
		class := "/sys/class/drm/" + entry.Name()
		c := card{Set: Set{Nodes: h.present("/dev/dri/" + entry.Name())}}
		// Mesa picks its driver by what it reads about the node in /sys.
		if own := h.follow(class); own != "" {
			hardware := path.Dir(path.Dir(own))
			c.Files = h.present(hardware)
			c.Links = []Link{{class, own}, {"/sys/dev/char/" + h.text(own+"/dev"), own}}
			switch path.Base(h.follow(hardware + "/driver")) {
			case "nvidia":
				continue
			case "amdgpu": // for ROCm
				c.Nodes = append(c.Nodes, h.present("/dev/kfd")...)
				c.add(h.sysfsEntry("/sys/class/kfd/kfd"))
				c.Files = append(c.Files, h.present("/sys/module/amdgpu")...)
			}
		}
		cards = append(cards, c)
	}
	return cards
}

// sysfsEntry returns a link in /sys together with what it leads to.
func (h Host) sysfsEntry(link string) Set {
	to := h.follow(link)
	if to == "" {
		return Set{}
	}
	return Set{Files: h.present(to), Links: []Link{{link, to}}}
}
