//go:build !linux

package cpu

func tilesPermitted() bool { return false }
