//go:build !linux

package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "nsbox: images and the servers need Linux")
	os.Exit(125)
}
