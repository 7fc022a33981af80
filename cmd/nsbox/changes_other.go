//go:build !linux

package main

func changeCommands() []command { return nil }
