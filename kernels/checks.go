package kernels

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"aiter_go/quant"
)

// TypeError refuses an argument of the wrong type or dtype.
type TypeError string

func (e TypeError) Error() string { return string(e) }

// ValueError refuses an argument of the wrong shape, device or value.
type ValueError string

func (e ValueError) Error() string { return string(e) }

// sizeLimit bounds every dimension, so that kernels may keep coordinates in 32 bits.
const sizeLimit = math.MaxInt32 + 1

// The dtypes that an argument may have.
var (
	floats     = []*DType{BF16, F16, F32}
	halves     = []*DType{BF16, F16}
	codes      = []*DType{U8, FP4x2}
	mxScales   = []*DType{U8, E8M0}
	nvScales   = []*DType{E4M3, U8}
	anyScales  = []*DType{U8, E8M0, E4M3}
	onlyWords  = []*DType{I32}
	indices    = []*DType{I32, I64}
	onlyE4M3   = []*DType{E4M3}
	onlySingle = []*DType{F32}
)

// stop is the panic that ends an operator early, so that its checks read as a plain list. Call.end recovers it.
type stop struct{ err error }

func must(err error) {
	if err != nil {
		panic(stop{err})
	}
}

func refuse(format string, args ...any) { must(ValueError(fmt.Sprintf(format, args...))) }

// refuseShape says what t's shape should have been.
func (t *Tensor) refuseShape(format string, args ...any) {
	refuse("%v has shape %v, expected %s", t.name, shape(t.Shape), fmt.Sprintf(format, args...))
}

// anyOf writes "a, b or c".
func anyOf[T any](format string, choices []T) string {
	words := make([]string, len(choices))
	for i, choice := range choices {
		words[i] = fmt.Sprintf(format, choice)
	}
	if last := len(words) - 1; last > 0 {
		return strings.Join(words[:last], ", ") + " or " + words[last]
	}
	return words[0]
}

// choose returns the position of an option's value among its choices.
func choose(option, value string, choices []string) int {
	index := slices.Index(choices, value)
	if index < 0 {
		refuse("%s is %s, expected %s", option, strconv.Quote(value), anyOf("%q", choices))
	}
	return index
}

func (t *Tensor) required() {
	if !t.present() {
		must(TypeError(fmt.Sprintf("%v is None, expected a tensor", t.name)))
	}
}

// needType also refuses an absent tensor.
func (t *Tensor) needType(dtypes []*DType) {
	if t.required(); !slices.Contains(dtypes, t.DType) {
		must(TypeError(fmt.Sprintf("%v has dtype %v, expected %s", t.name, t.DType, anyOf("%v", dtypes))))
	}
}

// needRank takes the names of the axes, for the message.
func (t *Tensor) needRank(dtypes []*DType, rank int, axes string) {
	if t.needType(dtypes); len(t.Shape) != rank {
		t.refuseShape("%d dimensions: %s", rank, axes)
	}
}

// needRows asks for at least one axis, and for leading axes that count as the rows of one matrix.
func (t *Tensor) needRows(dtypes []*DType) {
	if t.needType(dtypes); len(t.Shape) == 0 {
		t.refuseShape("at least one dimension")
	}
	if t.rows() >= sizeLimit {
		t.refuseShape("fewer than 2^31 rows in all")
	}
}

// needMultiple asks that an axis, counted from the end if negative, be a multiple of unit.
func (t *Tensor) needMultiple(axis, unit int, what string) {
	if t.Shape[(axis+len(t.Shape))%len(t.Shape)]%unit != 0 {
		t.refuseShape("%s to be a multiple of %d", what, unit)
	}
}

// needDerived bounds a dimension that is a multiple of one of t's own.
func (t *Tensor) needDerived(size int, what string) int {
	if size >= sizeLimit {
		t.refuseShape("%s below 2^31, not %d", what, size)
	}
	return size
}

// is reports whether t's shape is leading, then last.
func (t *Tensor) is(leading []int, last int) bool {
	return len(t.Shape) == len(leading)+1 && t.cols() == last && slices.Equal(t.leading(), leading)
}

func (t *Tensor) isMatrix(rows, cols int) bool {
	return len(t.Shape) == 2 && t.Shape[0] == rows && t.Shape[1] == cols
}

func joined(leading []int, last int) shape { return append(slices.Clone(leading), last) }

// needShape asks for the shape that follows from another tensor's.
func (t *Tensor) needShape(other *Tensor, leading []int, last int) {
	if !t.is(leading, last) {
		t.refuseShape("%v to match %v of shape %v", joined(leading, last), other.name, shape(other.Shape))
	}
}

// needShuffledScales asks for enough bytes. The layout is defined on the flat index, so any shape will do.
func (t *Tensor) needShuffledScales(rows, blocks int) {
	t.needRows(mxScales)
	rows, blocks = quant.RoundUp(rows, quant.ScaleTileRows), quant.RoundUp(blocks, quant.ScaleTileCols)
	if product(t.Shape) < rows*blocks {
		t.refuseShape("shuffled scales of at least %d elements, such as [%d, %d]", rows*blocks, rows, blocks)
	}
}

// needGlobal checks an optional NVFP4 global scale.
func (t *Tensor) needGlobal() {
	if t.present() {
		if t.needType(onlySingle); product(t.Shape) != 1 {
			t.refuseShape("one element")
		}
	}
}

// needRowGlobals checks the optional global scale of n rows of weights, which each may have their own.
func (t *Tensor) needRowGlobals(n int) {
	if t.present() {
		if t.needType(onlySingle); product(t.Shape) != 1 && !t.is(nil, n) {
			t.refuseShape("one element, or [%d]", n)
		}
	}
}

// needResult checks an optional tensor that the caller allocated for an operator to fill.
func (t *Tensor) needResult(dtypes []*DType, rows, cols int) {
	if t.present() {
		if t.needType(dtypes); t.rows() != rows || t.cols() != cols || !t.contiguousFrom(0) && !t.empty() {
			t.refuseShape("a contiguous result of %d rows and %d columns", rows, cols)
		}
	}
}

// needMemory refuses a tensor whose elements we could not safely address.
func (t *Tensor) needMemory() {
	if t.empty() {
		return
	}
	if t.Data == nil {
		refuse("%v has shape %v but no memory, expected a tensor that holds its data", t.name, shape(t.Shape))
	}
	for axis, stride := range t.Strides {
		if stride < 0 && t.Shape[axis] > 1 {
			refuse("%v has strides %v, expected none to be negative", t.name, shape(t.Strides))
		}
	}
	// A misaligned load would poison the CUDA context.
	if t.Device.Kind == CUDA && uintptr(t.Data)&uintptr(t.DType.Bytes-1) != 0 {
		refuse("%v starts at address %p, expected a multiple of %d", t.name, t.Data, t.DType.Bytes)
	}
}
