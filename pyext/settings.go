package pyext

import (
	"path/filepath"
	"strings"

	"aiter_go/gpu"
	"aiter_go/kernels"
	"aiter_go/kernels/cpu"
)

// SetLibraryDirs names the folders to search for NVRTC, as a list in the style of PATH.
func SetLibraryDirs(list string) error {
	gpu.SetLibraryDirs(filepath.SplitList(strings.Clone(list)))
	return nil
}

// InstructionSets lists those that the CPU back end can use here, best first, between spaces.
func InstructionSets() (string, error) { return strings.Join(cpu.InstructionSets(), " "), nil }

// ForceInstructionSet makes the CPU back end use one of them, or the best again for "".
func ForceInstructionSet(name string) error {
	if err := cpu.Force(strings.Clone(name)); err != nil {
		return kernels.ValueError(err.Error())
	}
	return nil
}
