package mount

import (
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/pkg/rootfs"
)

func (b *builder) mountOverlay(op rootfs.Op) error {
	target, err := b.openDirectory(op.Target)
	if err != nil {
		return err
	}
	b.leave()
	defer closeFD(target)
	overlay, err := b.newOverlay(op, target, func(int, int) error { return nil })
	if err != nil {
		return err
	}
	defer closeFD(overlay)
	return attach(overlay, target)
}

// newOverlay returns a detached overlay whose upper layer prepare has filled.
// Layers must be attached somewhere, so they go on target, for the overlay to hide.
func (b *builder) newOverlay(op rootfs.Op, target int, prepare func(lower, upper int) error) (int, error) {
	lower, err := hostTree(op, readOnly)
	if err != nil {
		return -1, err
	}
	defer closeFD(lower)
	layers, err := b.newTmpfs(rootfs.Op{Size: op.Size, Mode: 0o700})
	if err != nil {
		return -1, err
	}
	defer closeFD(layers)
	if err := attach(layers, target); err != nil {
		return -1, err
	}
	// Relative names keep the user's path, with its commas and colons, out of the options.
	if err := unix.Fchdir(layers); err != nil {
		return -1, err
	}
	for _, name := range []string{"lower", "upper", "work"} {
		if err := unix.Mkdir(name, 0o755); err != nil {
			return -1, err
		}
	}
	if err := unix.MoveMount(lower, "", layers, "lower", unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return -1, err
	}
	upper, err := unix.Open("upper", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, err
	}
	b.layers[op.Target] = upper
	// The overlay's own root takes its mode from here.
	if op.Mode != 0 {
		if err := unix.Chmod("upper", op.Mode); err != nil {
			return -1, err
		}
	}
	if err := prepare(lower, upper); err != nil {
		return -1, err
	}
	overlay, err := newFilesystem("overlay", writable, "lowerdir", "lower", "upperdir", "upper", "workdir", "work", "userxattr", "")
	if err != nil {
		return -1, err
	}
	return overlay, b.adopt(overlay)
}

// prefill puts the root's content, and the parents of its mount points, straight
// into the upper layer. Through the overlay that would need a copy-up, which
// fails for directories that belong to someone else.
func (b *builder) prefill(ops []rootfs.Op, lower, upper int) error {
	layer := tree{root: upper, own: b.own}
	defer layer.leave()
	for i, op := range ops {
		onAnotherMount := slices.ContainsFunc(ops[:i], func(earlier rootfs.Op) bool {
			return earlier.Kind.Mounts() && rootfs.Within(op.Target, earlier.Target)
		})
		if onAnotherMount {
			continue
		}
		// A directory in the upper layer would hide a link in the lower.
		parent := followLinks(lower, path.Dir(op.Target))
		if err := layer.enter(parent); err != nil {
			return err
		}
		if !op.Kind.Mounts() {
			b.made = append(b.made, op.Target)
			op.Target = path.Join(parent, path.Base(op.Target))
			if err := layer.create(op); err != nil {
				return err
			}
		}
	}
	return nil
}

// followLinks returns name with the links that root has along it resolved.
func followLinks(root int, name string) string {
	const maxLinks = 40
	resolved, rest := "/", strings.Split(name, "/")
	link := make([]byte, unix.PathMax)
	for links := 0; len(rest) > 0; {
		next := path.Join(resolved, rest[0])
		rest = rest[1:]
		n, err := unix.Readlinkat(root, "."+next, link)
		if err != nil || links == maxLinks {
			resolved = next
			continue
		}
		links++
		rest = append(strings.Split(string(link[:n]), "/"), rest...)
		if link[0] == '/' {
			resolved = "/"
		}
	}
	return resolved
}
