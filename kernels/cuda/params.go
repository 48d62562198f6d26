package cuda

import (
	"unsafe"

	"aiter_go/quant"
)

// The structs of this file are those of common/matrix.cuh.

type matrix struct {
	data                 uintptr
	rowStride, colStride int
	cols, dtype          int32
}

type operand struct {
	data, scales, zeros    matrix
	rows, k, blocks, group int32
}

// address is 0 for empty memory, which the kernels take as an absent argument.
func address(memory []byte) uintptr {
	if len(memory) == 0 {
		return 0
	}
	return uintptr(unsafe.Pointer(unsafe.SliceData(memory)))
}

func matrixOf(m *quant.Matrix) matrix {
	return matrix{address(m.Data), m.RowStride, m.ColStride, int32(m.Cols), int32(m.DType)}
}

func operandOf(o *quant.Operand) operand {
	return operand{
		matrixOf(&o.Data), matrixOf(&o.Scales), matrixOf(&o.Zeros),
		int32(o.Rows), int32(o.K), int32(o.Blocks()), int32(o.Group),
	}
}

func rowStrideBytes(m *quant.Matrix) int { return m.RowStride * m.DType.Bytes() }

// rowsAligned reports whether each row is contiguous and starts at a multiple of bytes.
func rowsAligned(m *quant.Matrix, bytes int) bool {
	return m.RowsAreContiguous() && address(m.Data)%uintptr(bytes) == 0 &&
		(m.Rows <= 1 || rowStrideBytes(m)%bytes == 0)
}

// access is a DType, plus vector if eight values of a row can move at once. An absent float matrix has access 0.
type access int

const vector access = 8

func floatAccess(m *quant.Matrix) access {
	switch {
	case !m.Present():
		return 0
	case m.Cols%8 == 0 && rowsAligned(m, 16):
		return access(m.DType) + vector
	default:
		return access(m.DType)
	}
}

// hasWords reports whether the codes of an FP4 operand can be read eight at a time.
func hasWords(o *quant.Operand) bool { return !o.Shuffled && o.K%8 == 0 && rowsAligned(&o.Data, 4) }

type layout int

const (
	plain layout = iota
	shuffled
	shuffledStrided
)

func layoutOf(m *quant.Matrix, isShuffled bool) layout {
	switch {
	case !isShuffled:
		return plain
	case m.Contiguous():
		return shuffled
	default:
		return shuffledStrided
	}
}

func codeLayout(o *quant.Operand) layout  { return layoutOf(&o.Data, o.Shuffled) }
func scaleLayout(o *quant.Operand) layout { return layoutOf(&o.Scales, o.ScalesShuffled) }
