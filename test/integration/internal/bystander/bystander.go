// Package bystander stands for an embedding program's package whose initialiser
// must not run in a sandbox's init.
package bystander

import "os"

// Initialised says that the initialiser ran.
var Initialised bool

func init() {
	if os.Args[0] == "nsbox-init" {
		panic("an embedder's initialiser ran in init")
	}
	Initialised = true
}
