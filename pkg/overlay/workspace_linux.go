package overlay

import (
	"os"
	"time"
)

// A Layer is an open directory. The caller keeps ownership of it.
type Layer struct {
	Dir *os.File

	// Host marks a user's own directory. Its permissions are never loosened in
	// order to read it, and what its owner could not read is neither copied nor
	// shown, even to root.
	Host bool

	// Shared marks a tree that never changes, on the file system that it is
	// copied to. Its files are linked there rather than copied.
	Shared bool

	// Except lists paths to pass over as if they were absent: those that other
	// mounts hid from the workload.
	Except []string
}

// A Workspace is an upper layer and the directory that it was mounted over.
// Its methods must not be called concurrently; separate processes may call them
// with the same Ledger.
type Workspace struct {
	// Upper is the layer that received the writes.
	Upper Layer

	// Lower is the directory beneath, which Commit writes to.
	Lower Layer

	// Since is when the overlay was mounted. What changed after that in a Lower
	// that is the Host's is a conflict.
	Since time.Time

	// Ledger names the file that remembers earlier commits, so that they are
	// not taken for the host's changes. If empty, the Workspace remembers them.
	Ledger string

	ledger ledger
}
