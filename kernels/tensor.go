package kernels

import (
	"fmt"
	"strconv"
	"strings"
	"unsafe"

	"aiter_go/quant"
)

// DType is an element type. Any type may be described, so that an error can name it.
type DType struct {
	Name  string // as torch spells it
	Bytes int
}

// The types that some operator reads as numbers. They are compared by address.
var (
	U8    = &DType{"uint8", 1}
	I32   = &DType{"int32", 4}
	I64   = &DType{"int64", 8}
	BF16  = &DType{"bfloat16", 2}
	F16   = &DType{"float16", 2}
	F32   = &DType{"float32", 4}
	FP4x2 = &DType{"float4_e2m1fn_x2", 1}
	E8M0  = &DType{"float8_e8m0fnu", 1}
	E4M3  = &DType{"float8_e4m3fn", 1}
)

func (d *DType) String() string { return d.Name }

func (d *DType) stored() quant.DType {
	switch d {
	case BF16:
		return quant.BF16
	case F16:
		return quant.F16
	case F32:
		return quant.F32
	case I32:
		return quant.I32
	case I64:
		return quant.I64
	default:
		return quant.U8
	}
}

// Device is where a tensor's memory is.
type Device struct {
	Kind  string
	Index int
}

// The kinds of device that we serve.
const (
	CPU  = "cpu"
	CUDA = "cuda"
)

func (d Device) String() string {
	if d.Kind == CUDA {
		return fmt.Sprintf("%s:%d", d.Kind, d.Index)
	}
	return d.Kind
}

// Tensor is a strided view of memory that it does not own. The zero Tensor stands for an absent argument.
type Tensor struct {
	Data    unsafe.Pointer // element (0, ..., 0); may be nil if there is none
	DType   *DType
	Device  Device
	Shape   []int
	Strides []int // in elements

	name name
}

// name is a word of a space-separated list. It is looked up only when an error needs it.
type name struct {
	list  string
	index int
}

func (n name) String() string {
	if words := strings.Fields(n.list); n.index < len(words) {
		return words[n.index]
	}
	return fmt.Sprintf("tensor %d", n.index+1)
}

// shape prints as [2, 3].
type shape []int

func (s shape) String() string {
	sizes := make([]string, len(s))
	for i, size := range s {
		sizes[i] = strconv.Itoa(size)
	}
	return "[" + strings.Join(sizes, ", ") + "]"
}

func (t *Tensor) present() bool { return t.DType != nil }

// leading is the shape without its last axis.
func (t *Tensor) leading() []int { return t.Shape[:max(len(t.Shape)-1, 0)] }

// rows counts the rows of the tensor as a matrix.
func (t *Tensor) rows() int { return product(t.leading()) }

func (t *Tensor) cols() int {
	if len(t.Shape) == 0 {
		return 1
	}
	return t.Shape[len(t.Shape)-1]
}

// product saturates far above any size that passes the checks, so that a repeated view cannot overflow it.
func product(sizes []int) int {
	const limit = 1 << 62
	total := 1
	for _, size := range sizes {
		if total >= sizeLimit && size > limit/total {
			total = limit
		} else {
			total *= size
		}
	}
	return total
}

func (t *Tensor) empty() bool { return !t.present() || product(t.Shape) == 0 }

// spanBytes is the distance from the first byte of the tensor to just after its last.
func (t *Tensor) spanBytes() int {
	if !t.present() {
		return 0
	}
	last := 0
	for axis, size := range t.Shape {
		if size == 0 {
			return 0
		}
		last += (size - 1) * t.Strides[axis]
	}
	return (last + 1) * t.DType.Bytes
}

func (t *Tensor) bytes() []byte {
	if span := t.spanBytes(); span > 0 {
		return unsafe.Slice((*byte)(t.Data), span)
	}
	return nil
}

// mergedStride returns the one stride that walks the axes from first up to end, if there is one.
func (t *Tensor) mergedStride(first, end int) (stride int, merges bool) {
	count := 1
	for axis := end - 1; axis >= first; axis-- {
		switch size := t.Shape[axis]; {
		case size == 1:
			continue
		case count == 1:
			stride = t.Strides[axis]
		case t.Strides[axis] != stride*count:
			return 0, t.empty()
		}
		count *= t.Shape[axis]
	}
	return stride, true
}

// contiguousFrom reports whether the axes from first on are row-major without gaps.
func (t *Tensor) contiguousFrom(first int) bool {
	stride, merges := t.mergedStride(first, len(t.Shape))
	return merges && (stride == 1 || product(t.Shape[first:]) <= 1)
}

// asMatrix views the leading axes as the rows of m, and reports whether they merge. An axis of one element gets the
// stride of a contiguous matrix, whatever it came with, so that no back end leaves its fast path for a stride that
// means nothing.
func (t *Tensor) asMatrix(m *quant.Matrix) (merges bool) {
	m.Data, m.DType, m.Rows, m.Cols = t.bytes(), t.DType.stored(), t.rows(), t.cols()
	m.RowStride, m.ColStride = m.Cols, 1
	if m.Cols > 1 {
		m.ColStride = t.Strides[len(t.Shape)-1]
	}
	if merges = true; m.Rows > 1 {
		m.RowStride, merges = t.mergedStride(0, len(t.Shape)-1)
	}
	return merges
}

// packedLike returns a contiguous tensor of t's shape and type in data.
func (t *Tensor) packedLike(data []byte) Tensor {
	packed := *t
	packed.Data = unsafe.Pointer(unsafe.SliceData(data))
	packed.Strides = make([]int, len(t.Shape))
	for axis := range t.Shape {
		packed.Strides[axis] = product(t.Shape[axis+1:])
	}
	return packed
}
