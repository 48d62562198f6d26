package quant

import (
	"encoding/binary"
	"math"
)

// DType says how the elements of a Matrix are stored.
type DType int

// Codes and 8-bit scales are all U8 here: an Operand's Format says what they mean.
const (
	U8 DType = iota
	BF16
	F16
	F32
	I32
	I64
	E4M3 // only the Dense X of a Gemm
)

// Bytes is the size of one element.
func (d DType) Bytes() int {
	return [...]int{U8: 1, BF16: 2, F16: 2, F32: 4, I32: 4, I64: 8, E4M3: 1}[d]
}

// Matrix is a strided view of memory that it does not own. The zero Matrix stands for an absent argument.
type Matrix struct {
	// Data starts at element (0, 0). In a call to a GPU back end it is device memory, which Go must not touch.
	Data       []byte
	DType      DType
	Rows, Cols int
	// Strides count elements. They are never negative, and 0 repeats an input.
	RowStride, ColStride int
}

// NewMatrix views data as a row-major matrix without gaps.
func NewMatrix(data []byte, dtype DType, rows, cols int) Matrix {
	return Matrix{Data: data, DType: dtype, Rows: rows, Cols: cols, RowStride: cols, ColStride: 1}
}

// Present reports whether the matrix holds any element.
func (m *Matrix) Present() bool { return len(m.Data) > 0 }

// RowsAreContiguous reports whether each row's elements follow each other.
func (m *Matrix) RowsAreContiguous() bool { return m.ColStride == 1 || m.Cols <= 1 }

// Contiguous reports whether the matrix is row-major without gaps.
func (m *Matrix) Contiguous() bool {
	return m.RowsAreContiguous() && (m.RowStride == m.Cols || m.Rows <= 1)
}

// From returns the memory that starts at element (row, col).
func (m *Matrix) From(row, col int) []byte {
	return m.Data[(row*m.RowStride+col*m.ColStride)*m.DType.Bytes():]
}

// Repeated returns one row as a matrix in which every row is that one. An absent matrix stays absent.
func (m *Matrix) Repeated(row int) Matrix {
	if !m.Present() {
		return Matrix{}
	}
	return Matrix{Data: m.From(row, 0), DType: m.DType, Rows: 1, Cols: m.Cols, ColStride: m.ColStride}
}

// Int returns an element of an I32 or I64 matrix.
func (m *Matrix) Int(row, col int) int {
	if m.DType == I64 {
		return int(binary.LittleEndian.Uint64(m.From(row, col)))
	}
	return int(int32(m.Word(row, col)))
}

// Byte returns an element of a U8 matrix.
func (m *Matrix) Byte(row, col int) byte { return m.Data[row*m.RowStride+col*m.ColStride] }

// FlatByte returns the byte that would lie at index if the U8 matrix were contiguous.
// The shuffled layouts are defined on this index, whatever the shape and strides of their tensor.
func (m *Matrix) FlatByte(index int) byte { return m.Byte(index/m.Cols, index%m.Cols) }

// Word returns an element of an I32 matrix.
func (m *Matrix) Word(row, col int) uint32 { return binary.LittleEndian.Uint32(m.From(row, col)) }

// SetWord stores an element of an I32 matrix.
func (m *Matrix) SetWord(row, col int, word uint32) {
	binary.LittleEndian.PutUint32(m.From(row, col), word)
}

// Float returns an element of a floating-point matrix, widened exactly.
func (m *Matrix) Float(row, col int) float32 {
	switch m.DType {
	case BF16:
		return DecodeBF16(binary.LittleEndian.Uint16(m.From(row, col)))
	case E4M3:
		return DecodeE4M3(m.Byte(row, col))
	case F16:
		return DecodeF16(binary.LittleEndian.Uint16(m.From(row, col)))
	default:
		return math.Float32frombits(m.Word(row, col))
	}
}

// SetFloat rounds v once and stores it in a floating-point matrix.
func (m *Matrix) SetFloat(row, col int, v float64) {
	switch m.DType {
	case BF16:
		binary.LittleEndian.PutUint16(m.From(row, col), EncodeBF16(v))
	case F16:
		binary.LittleEndian.PutUint16(m.From(row, col), EncodeF16(v))
	default:
		m.SetWord(row, col, math.Float32bits(float32(v)))
	}
}

// Round returns the value of the floating-point type that is nearest to v.
func (d DType) Round(v float64) float32 {
	switch d {
	case BF16:
		return DecodeBF16(EncodeBF16(v))
	case F16:
		return DecodeF16(EncodeF16(v))
	default:
		return float32(v)
	}
}
