package nsbox

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/nsbox/nsbox/internal/launch"
	"github.com/nsbox/nsbox/internal/shortage"
)

// assignIdentity decides whom the workload runs as on the host, so that what it
// writes to a share belongs to that share's owner.
func (s *Sandbox) assignIdentity(b *blueprint) error {
	id, err := s.init.Identity()
	if err != nil {
		return err
	}
	if id != launch.Caller() {
		if id, err = b.mapShares(id); err != nil {
			return err
		}
		if err := s.group.Delegate(id.UID, id.GID); err != nil {
			return &SetupError{Step: "delegate the cgroup", Err: err}
		}
	}
	b.identity = id
	return s.init.MapUser(id, &b.setup)
}

// mapShares id-maps every share for id. Where a writable one cannot be, as on
// NFS, the workload runs as its owner instead, which is the identity returned.
func (b *blueprint) mapShares(id launch.Identity) (launch.Identity, error) {
	stuck, err := b.tryMapping(id)
	if stuck != nil && stuck.owner.UID != 0 && stuck.owner.GID != 0 && !shortage.Is(err) {
		id = stuck.owner
		stuck, err = b.tryMapping(id)
	}
	if stuck == nil {
		return id, nil
	}
	if shortage.Is(err) {
		return id, &SetupError{Step: "id-map the " + stuck.role, Path: stuck.Source, Err: err}
	}
	return id, &SetupError{
		Step: "id-map the " + stuck.role,
		Path: stuck.Source,
		Err:  fmt.Errorf("%w (%w)", errors.ErrUnsupported, err),
		Fix:  "the workload never runs as root, so chown it to one ordinary user and group, or move it to a local file system",
	}
}

// tryMapping returns the first writable share that id cannot be made to own.
func (b *blueprint) tryMapping(id launch.Identity) (*share, error) {
	mapper := launch.Mapper{Workload: id}
	defer mapper.Close()
	for _, share := range b.shares {
		share.dropTree()
		// Made here, it is also in reach where the workload could not walk to it.
		tree, err := unix.OpenTree(share.fd, "", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE|unix.AT_EMPTY_PATH)
		if err == nil {
			share.Tree = tree
		}
		needsMap := share.owner != id && !share.public
		if err == nil && needsMap {
			err = mapper.Map(tree, share.owner)
		}
		if shortage.Is(err) || err != nil && needsMap && share.Writable {
			return share, err
		}
	}
	return nil, nil
}
