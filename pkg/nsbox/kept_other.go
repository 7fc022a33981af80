//go:build !linux

package nsbox

import "context"

func (*Sandbox) holdLayers(context.Context) error { return errNoDetached }
func (*Sandbox) keepChanges(*Cmd) (string, error) { return "", errNoDetached }

// Destroy needs Linux.
func (*Detached) Destroy(context.Context) error { return errNoDetached }
