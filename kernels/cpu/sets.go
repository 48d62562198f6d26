package cpu

import (
	"fmt"
	"sync/atomic"

	"aiter_go/quant"
)

// An instructionSet is one version of every kernel. The portable ones say what each computes.
// Kernels check nothing, and those in assembly not even bounds.
type instructionSet struct {
	name string
	// panel is the number of rows of weights that a product takes at once: two vectors of them.
	panel int
	// macsPerNano is roughly the speed of a product, to decide on threads.
	macsPerNano int

	mx, nv    blockKernels
	bf16, f16 halfKernels

	// floatDirectRows is the most rows that floatDirect takes.
	floatDirectRows int
	// splits says that the method split is faster than floats.
	splits bool

	combine        func(sums, bias []float32, global, alpha, beta float32, count int)
	sigmoidGate    func(dst, gates, ups []float32, limit, linear, cubic, upOffset float32, count int)
	addSquares     func(sums []float64, values []float32, count int)
	weigh          func(values, weights []float32, factor float32, count int)
	gather         func(dst []byte, dstStride, dstStep int, src []byte, rowStride, pieceStride, pieces int)
	scalesShuffled scaleKernel
	decodeBytes    func(tile, codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)
	decodeInt16    func(tile, codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)
	addCodeStrays  func(sums []float32, words []uint32, scales []float32, strays []byte, count int)
	addInt16Strays func(sums []float32, sumStride int, tile []byte, scales []float32, strays []byte, count int)
	floatTiled     func(sums []float32, sumStride int, x []byte, xStride, rows int, tile, scales []float32, run, runs int)
	tryGrids       func(levels, errors, grids, weights, importance, feedback []float32, mask uint32, rounder float32)

	awq awqKernels
	// pairs is nil for most.
	pairs *pairKernels
}

// blockKernels are those that differ between MXFP4 and NVFP4.
type blockKernels struct {
	block int

	maxima func(dst []uint32, values []float32, blocks int)
	encode func(codes []byte, values, factors []float32, pieces int, ahead uintptr)
	expand func(dst []float32,
		codes []byte, pieceStride int, scales []float32, global float32, pieces int)
	roundBlocks    func(dst []byte, values, factors []float32, pieces int)
	splitDigits    func(dst []byte, digitStride int, strayBits []byte, values, factors []float32, limit float32, blocks int)
	splitInt16     func(dst, strayBits []byte, values, factors []float32, limit float32, blocks int)
	correctBlocks  func(x []byte, blocks int)
	scalesGathered scaleKernel
	decodeFloats   func(tile, scales []float32, codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)

	intDirect, floatDirect directKernel

	digitDirect func(sums []float32, words []uint32, x []byte, xStride, digits int,
		scales []float32, codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)

	intTiled, int16Tiled func(sums []float32, sumStride int, x []byte, xStride, rows int,
		tile []byte, scales []float32, scaleStride, blocks int, ahead uintptr)
}

// With every load of codes, the awqKernels prefetch those that lie ahead bytes further on, or from the address ahead.
type awqKernels struct {
	expand       func(dst []float32, codes []byte, zeros, scales []float32, count int)
	decodeBytes  func(tile []byte, panelBytes int, codes []byte, codeStride int, zeros []byte, ahead, depth int)
	decodeFloats func(tile []byte, panelBytes int,
		codes []byte, codeStride int, zeros []byte, ahead int, scales []float32, rounder float32, depth int)
	decodeInt16 func(tile []byte, panelBytes int, powers []float32,
		codes []byte, codeStride int, zeros []byte, ahead int, scales []float32, depth int)
	intDirect func(sums []float32, x []byte,
		codes []byte, codeStride int, zeros []byte, ahead int, scales []float32, chunks int)
	floatDirect func(sums, x []float32,
		codes []byte, codeStride int, zeros []byte, ahead int, scales []float32, rounder float32, depth, chunks int)
	// lookUp is nil where a vector is too short for a table.
	lookUp func(sums, x []float32,
		codes []byte, codeStride int, scales, offsets []float32, rounder float32, ahead uintptr, chunks int)
}

// halfKernels are those that differ between bfloat16 and float16.
type halfKernels struct {
	widen  func(dst []float32, src []byte, count int)
	narrow func(dst []byte, src []float32, count int)
}

// A kernel with a parameter ahead prefetches from there as many bytes as it consumes, in any order within windowBytes.
// The address need not be valid.
type (
	scaleKernel  func(dst []float32, src []byte, blocks int, skip uint32, ahead uintptr)
	directKernel func(sums []float32, sumStride int, x []byte, xStride, rows int,
		scales []float32, codes []byte, rowStride, pieceStride, pieces int, ahead uintptr)
)

// lanes is the number of floats in a vector.
func (s *instructionSet) lanes() int { return s.panel / 2 }

func (s *instructionSet) forFormat(format quant.Format) *blockKernels {
	switch format {
	case quant.MXFP4, quant.AWQ: // AWQ takes only the blocks of rounded activations from it
		return &s.mx
	case quant.NVFP4:
		return &s.nv
	}
	panic("cpu: no kernels for " + format.String())
}

func (s *instructionSet) forHalf(dtype quant.DType) *halfKernels {
	if dtype == quant.F16 {
		return &s.f16
	}
	return &s.bf16
}

var (
	available = append(vectorSets(), &portable)
	chosen    atomic.Pointer[instructionSet]
)

func init() { chosen.Store(available[0]) }

// InstructionSets lists the instruction sets that this machine has, best first. The last is "portable".
func InstructionSets() []string {
	var names []string
	for _, set := range available {
		names = append(names, set.name)
	}
	return names
}

// Force makes later calls use one of InstructionSets. The empty name goes back to the best.
func Force(name string) error {
	for _, set := range available {
		if set.name == name || name == "" {
			chosen.Store(set)
			return nil
		}
	}
	return fmt.Errorf("instruction set: got %q, expected one that this machine has: %q", name, InstructionSets())
}
