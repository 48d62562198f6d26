package cpu

import (
	"math"
	"unsafe"

	"aiter_go/quant"
)

const (
	// segment is the number of elements of a row that pass through the kernels at once.
	segment       = 1024
	segmentBlocks = segment / quant.NVBlock
	// segmentNanos is roughly what it costs to quantize or dequantize one.
	segmentNanos = 400
	// pieceDepth is the number of codes in a piece.
	pieceDepth = 2 * quant.PieceBytes
	// vectorFloats is the unit of the kernels that take a count of floats, and a cache line of them.
	vectorFloats = 16
	maxPanel     = 32

	signBit      = 1 << 31
	infinityBits = 0x7F800000
)

// buffers is all the memory of one thread. Every field is a multiple of 64 bytes, which keeps them all aligned.
type buffers struct {
	values, others [segment]float32
	largest        [segmentBlocks]uint32
	factors        [segmentBlocks]float32
	codeBytes      [segment / 2]byte
	tileShapes     [64]byte
	scaleBytes     [segmentBlocks]byte
	strayBits      [bandRows][segment / 64]uint64
	rowRuns        [2][tileRows / 2]rowRun

	staged         [maxPanel * segment / 2]byte
	gatheredScales [max(maxPanel*segmentBlocks, maxStrip/2)]byte
	scales         [max(maxPanel*segmentBlocks, maxStrip)]float32
	offsets        [maxStrip]float32
	tile           [maxChunk * (awqDepth + 1)]float32
	sums, gates    [tileFloats]float32
	transposed     [transposedFloats]float32
}

func tabulate[T any](count int, entry func(byte) T) []T {
	values := make([]T, count)
	for i := range values {
		values[i] = entry(byte(i))
	}
	return values
}

var (
	e2m1Values = [16]float32(tabulate(16, quant.DecodeE2M1))
	e8m0Values = [256]float32(tabulate(256, quant.DecodeE8M0))
	e4m3Values = [256]float32(tabulate(256, quant.DecodeE4M3))
	allZeros   [segment]float32
	allOnes    = tabulate(segment, func(byte) float32 { return 1 })
)

// scaleValues returns the values of the scale bytes that go with a size of block.
func scaleValues(block int) *[256]float32 {
	if block == quant.NVBlock {
		return &e4m3Values
	}
	return &e8m0Values
}

// view reads a slice's memory as another type.
func view[To, From any](s []From) []To {
	count := uintptr(len(s)) * unsafe.Sizeof(*new(From)) / unsafe.Sizeof(*new(To))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), count)
}

// address is for prefetching only.
func address(s []byte, offset int) uintptr {
	return uintptr(unsafe.Pointer(unsafe.SliceData(s))) + uintptr(offset)
}

func finite(v float32) bool { return math.Float32bits(v)&^signBit < infinityBits }

// eachSegment calls do for the segments of every row of a matrix.
func (c *call) eachSegment(rows, cols, nanos int, do func(w *worker, row, first, count int)) error {
	perRow := quant.CeilDiv(cols, segment)
	return c.each(rows*perRow, 40+nanos*min(cols, segment)/segment, func(w *worker, index int) {
		row, first := index/perRow, index%perRow*segment
		do(w, row, first, min(segment, cols-first))
	})
}

// load widens count elements of a row into dst, and returns them. Zeros follow up to a multiple of 32.
func (s *instructionSet) load(dst []float32, m *quant.Matrix, row, first, count int) []float32 {
	done := 0
	switch {
	case !m.RowsAreContiguous():
	case m.DType == quant.E4M3:
		for i, b := range m.From(row, first)[:count] {
			dst[i] = e4m3Values[b]
		}
		done = count
	case m.DType == quant.F32:
		done = copy(view[byte](dst), m.From(row, first)[:4*count]) / 4
	default:
		done = count / vectorFloats * vectorFloats
		s.forHalf(m.DType).widen(dst[:done], m.From(row, first)[:2*done], done)
	}
	for i := done; i < count; i++ {
		dst[i] = m.Float(row, first+i)
	}
	clear(dst[count:quant.RoundUp(count, pieceDepth)])
	return dst[:count]
}

// store rounds values into a row.
func (s *instructionSet) store(m *quant.Matrix, row, first int, values []float32) {
	done := 0
	switch {
	case !m.RowsAreContiguous():
	case m.DType == quant.F32:
		done = copy(m.From(row, first), view[byte](values)) / 4
	default:
		done = len(values) / vectorFloats * vectorFloats
		s.forHalf(m.DType).narrow(m.From(row, first)[:2*done], values, done)
	}
	for i := done; i < len(values); i++ {
		m.SetFloat(row, first+i, float64(values[i]))
	}
}

// loadBytes fills dst from a row of a U8 matrix.
func loadBytes(dst []byte, m *quant.Matrix, row, first int) {
	src := m.From(row, first)
	if m.RowsAreContiguous() {
		copy(dst, src)
		return
	}
	for i := range dst {
		dst[i] = src[i*m.ColStride]
	}
}

// loadCodes copies the codes of count elements of a row into dst. Zeros follow up to a whole piece.
func loadCodes(dst []byte, o *quant.Operand, row, first, count int) {
	if o.Shuffled {
		for i := range count / 2 {
			dst[i] = o.CodePair(row, first/2+i)
		}
	} else {
		loadBytes(dst[:count/2], &o.Data, row, first/2)
	}
	clear(dst[count/2 : quant.RoundUp(count/2, quant.PieceBytes)])
}

// loadScales fills dst with scale bytes of a row.
func loadScales(dst []byte, o *quant.Operand, row, firstBlock int) {
	switch {
	case !o.ScalesShuffled:
		loadBytes(dst, &o.Scales, row, firstBlock)
	case o.Scales.Contiguous():
		blocks := o.Blocks()
		for i := range dst {
			dst[i] = o.Scales.Data[quant.ShuffledScaleIndex(row, firstBlock+i, blocks)]
		}
	default:
		for i := range dst {
			dst[i] = o.ScaleByte(row, firstBlock+i)
		}
	}
}

// codesInPlace returns the memory of a row from element first on, and the distances to the next row (within a group
// of 16) and the next piece. It returns nil if count elements are not whole pieces that a kernel can read there.
func codesInPlace(o *quant.Operand, row, first, count int) (codes []byte, rowStride, pieceStride int) {
	switch {
	case count%pieceDepth != 0:
	case o.Shuffled && o.Data.Contiguous():
		codes = o.Data.Data[quant.ShuffledWeightIndex(row, first/2, o.K/2):]
		return codes, quant.PieceBytes, quant.WeightGroupRows * quant.PieceBytes
	case !o.Shuffled && o.Data.RowsAreContiguous():
		return o.Data.From(row, first/2), o.Data.RowStride, quant.PieceBytes
	}
	return nil, 0, 0
}

func globalScale(m *quant.Matrix) float32 {
	if m.Present() {
		return m.Float(0, 0)
	}
	return 1
}
