//go:build !unix

package main

import "os"

func inherited(string, int) *os.File { return nil }
