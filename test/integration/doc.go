// Package integration holds black-box tests of the built binaries and the public
// packages. They need user namespaces and cgroups; see docs/testing.md.
package integration
