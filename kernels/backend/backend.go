// Package backend says what the operators ask of a back end, and what a back end may ask of its caller.
package backend

import (
	"errors"

	"aiter_go/quant"
)

// ErrInterrupted is returned by a call that stopped because Host.Interrupted told it to.
var ErrInterrupted = errors.New("interrupted")

// Host is the program that makes one call. Its methods may be used only on the goroutine of that call.
type Host interface {
	// Device is the ordinal of the CUDA device that holds the tensors.
	Device() int
	// Stream is the CUDA stream that the work goes to.
	Stream() uintptr
	// Threads is the most threads that a CPU call may use.
	Threads() int
	// BatchInvariant says that the bits of a row of results must not depend on the other rows, or on their number.
	BatchInvariant() bool
	// Scratch returns uninitialised memory on the tensors' device, aligned to at least 64 bytes. It stays valid for
	// the work that this call queues. A call may ask several times.
	Scratch(bytes int) ([]byte, error)
	// Interrupted reports whether the user wants the call to stop. It is slow: ask about ten times a second.
	Interrupted() bool
}

// Team is a Host that may have threads of its own, with which a CPU call should not compete.
type Team interface {
	HasTeam() bool
	// RunTeam calls work on up to so many threads, and waits for all. Member 0 is the calling goroutine.
	RunTeam(members int, work func(member int))
}

// Backend runs operators whose arguments have been checked. No dimension is 0, with two exceptions: a Gemm's K, and
// the rows of a QuantizeNVFP4 that must still write its Global.
type Backend interface {
	Copy(Host, *quant.Copy) error
	ShuffleScales(Host, *quant.ShuffleScales) error
	Quantize(Host, *quant.Quantize) error
	NormQuantize(Host, *quant.NormQuantize) error
	GatedQuantize(Host, *quant.GatedQuantize) error
	QuantizeNVFP4(Host, *quant.QuantizeNVFP4) error
	QuantizeAWQ(Host, *quant.QuantizeAWQ) error
	RoundBlocks(Host, *quant.RoundBlocks) error
	Dequantize(Host, *quant.Dequantize) error
	Gemm(Host, *quant.Gemm) error
	GroupedGemm(Host, *quant.GroupedGemm) error
	Experts(Host, *quant.Experts) error
}
