package device

import (
	"errors"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"
)

// A Number identifies a device: its kind, S_IFCHR or S_IFBLK, and its major and minor.
type Number struct {
	Kind uint32
	Rdev uint64
}

// Copy makes a node for each device that only uid may open, and returns each as
// a detached mount, for the caller to close. The nodes exist nowhere else, and
// the host's own are left as they are. It needs the host's root.
func Copy(devices []Number, uid, gid int) (mounts []int, err error) {
	onDoomedThread(func() { mounts, err = makeNodes(devices, uid, gid) })
	if err != nil {
		for _, mount := range mounts {
			_ = unix.Close(mount)
		}
		return nil, err
	}
	return mounts, nil
}

// onDoomedThread runs work on a thread that ends with it. The main thread
// cannot end, and its namespaces are what /proc/self shows.
func onDoomedThread(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			defer runtime.UnlockOSThread()
			onDoomedThread(work)
			return
		}
		work()
	}()
	<-done
}

// makeNodes uses a mount namespace of its own, because before Linux 6.15 only
// an attached mount can be cloned.
func makeNodes(devices []Number, uid, gid int) (mounts []int, err error) {
	const scratch = "/dev"
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return nil, err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return nil, err
	}
	if err := unix.Mount("tmpfs", scratch, "tmpfs", unix.MS_NOSUID|unix.MS_NOEXEC, "mode=700"); err != nil {
		return nil, err
	}
	for i, device := range devices {
		node := scratch + "/" + strconv.Itoa(i)
		if err := unix.Mknod(node, device.Kind, int(device.Rdev)); err != nil {
			return mounts, err
		}
		if err := errors.Join(unix.Chmod(node, 0o600), unix.Chown(node, uid, gid)); err != nil {
			return mounts, err
		}
		mount, err := unix.OpenTree(unix.AT_FDCWD, node, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		if err != nil {
			return mounts, err
		}
		mounts = append(mounts, mount)
	}
	return mounts, nil
}
