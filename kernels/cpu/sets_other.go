//go:build !amd64

package cpu

func vectorSets() []*instructionSet { return nil }

func standardFloats() (previous uint32) { return 0 }

func restoreFloats(uint32) {}
