package cpu

import (
	"encoding/binary"
	"math"
	"math/bits"
	"unsafe"

	"aiter_go/quant"
)

// The method split multiplies 16-bit activations by integer instructions, without any rounding. Nearly all values of a
// block are whole multiples of a unit that lies 14 bits below the largest. The others are strays: they count as 0, and
// their products are added one by one. Normal bfloat16 has one stray in 120, and a gate's output one in 20.
//
// Up to digitRows rows become digits in base 256, as rows of intBlocks for a direct product. They take a third digit
// where that is cheaper than their strays. More rows become int16Blocks.
//
// Two digits and int16Blocks give the same bits if they add their strays after the same steps. The batch-invariant mode
// relies on that, and decides row by row whether there are too many strays.
const (
	digitRows            = 2
	maxDigits, digitBits = 3, 8
	// awqSplitRows is the number of rows from which it pays to turn AWQ's rounded weights into integers. On a
	// Sapphire Rapids that loses a fifth with 8, is even with 16, and saves a quarter with 256.
	awqSplitRows = 32
	// bandRows is the number of rows of int16Blocks that share a list of strays.
	bandRows = 24
	// With more than one stray in so many values, a third digit or floats are faster: measured on a Zen 3.
	valuesPerStray = 22
	// valuesPerInvariantStray lets all rows of a gate's output through: a mix of methods is slower than either.
	valuesPerInvariantStray = 12
	// leastSplitExponent keeps a unit, times any E4M3 scale, a normal number.
	leastSplitExponent = -60
	// awqMantissaBits is how far awqDecodeInt16 moves the point of a scale.
	awqMantissaBits = 7
)

// An int16Block is a block of whole numbers in int16Order, and their unit over that of the weights, as a float32.
const int16BlockTrailer = 4

// int16Order pairs element k of every eight with k + 4, as the halves of a word hold their nibbles.
func int16Order(k int) int { return k&^7 | k&3<<1 | k&7>>2 }

// A stray says where the kernels find its weights and scales, in units of 4 bytes. Assembly knows this layout.
type stray struct {
	value float32
	// selector is the position of a code in its word, or a pair of int16 with a 1 in the place of the weight.
	selector        uint32
	weights, scales uint16
	row             uint32 // within the band
}

// A splitPart describes a segment of a band.
type splitPart struct {
	// digits is the number of bytes of each whole number.
	digits int32
	// floatRows has a bit for each row that only floats can hold.
	floatRows uint32
	// starts[i] is the index of the first stray of step i.
	starts [segment/pieceDepth + 1]int32
}

// splitX holds the activations of a whole product. A band is rows that are prepared together.
type splitX struct {
	inDigits bool
	// step is the number of k that a kernel takes at once.
	rows, band, block, step int
	// weightBits is the number of bits that the integer weights have after their point.
	weightBits int
	// sharedScales says that the weights of a step have the same scales.
	sharedScales bool
	// stride is the distance between rows of blocks, and room the most strays of a part.
	stride, segments, room int

	data   []byte
	strays []stray
	parts  []splitPart
}

// newSplitX returns a layout, without its memory.
func (c *call) newSplitX(x, weights *quant.Operand) splitX {
	rows, k := x.Rows, x.K
	s := splitX{
		rows: rows, band: min(rows, bandRows), block: c.forFormat(weights.Format).block,
		step: decodedBytes / 2 / c.panel, weightBits: 1, segments: quant.CeilDiv(k, segment),
	}
	if weights.Format.Traits().Transposed { // a sum of 32 products might overflow
		s.block, s.weightBits, s.sharedScales = quant.NVBlock, awqMantissaBits, true
		s.step = min(weights.Group&-weights.Group, 2*awqDepth)
	} else if rows == 1 || x.Data.DType == quant.F16 {
		s.inDigits, s.band, s.step = true, 1, segment
	}
	s.room = s.band * min(k, segment) / valuesPerStray
	if c.invariant {
		s.step, s.room = decodedBytes/2/c.panel, s.band*min(k, segment)/valuesPerInvariantStray
	}
	s.stride = 64 * (quant.CeilDiv(s.offset(quant.RoundUp(k, pieceDepth)), 64) | 1)
	return s
}

// offset returns the number of bytes that precede element k, which starts a block, in its row.
func (s *splitX) offset(k int) int {
	if s.inDigits {
		return k / s.block * (s.block + intBlockTrailer)
	}
	return k / s.block * (2*s.block + int16BlockTrailer)
}

func (s *splitX) dataBytes() int {
	if s.inDigits {
		return maxDigits * s.rows * s.stride
	}
	return s.rows * s.stride
}

func (s *splitX) partCount() int { return quant.CeilDiv(s.rows, max(s.band, 1)) * s.segments }

// bytes is the size of its memory, a multiple of 64.
func (s *splitX) bytes() int {
	partBytes := s.room*int(unsafe.Sizeof(stray{})) + int(unsafe.Sizeof(splitPart{}))
	return s.dataBytes() + quant.RoundUp(s.partCount()*partBytes, 64)
}

func (s *splitX) place(scratch []byte) {
	s.data, scratch = scratch[:s.dataBytes()], scratch[s.dataBytes():]
	s.strays = view[stray](scratch)[:s.partCount()*s.room]
	s.parts = view[splitPart](scratch[len(view[byte](s.strays)):])[:s.partCount()]
}

// straysAt returns those of a band in the step that starts at element k, as the kernels take them.
func (s *splitX) straysAt(band, k int) (strays []byte, count int) {
	index, step := band*s.segments+k/segment, k%segment/s.step
	first, end := int(s.parts[index].starts[step]), int(s.parts[index].starts[step+1])
	return view[byte](s.strays[index*s.room+first : index*s.room+end]), end - first
}

// holds reports whether all the tile's rows are split in the segment of element k.
func (t *tile) holds(k int) bool {
	s := &t.split
	for m, band := 0, t.m/s.band; m < t.rows; m, band = m+s.band, band+1 {
		if s.parts[band*s.segments+k/segment].floatRows != 0 {
			return false
		}
	}
	return true
}

// A rowRun is consecutive rows of a tile.
type rowRun struct{ first, count int }

// sortRows returns the tile's rows that are split in the segment of element k, and the others.
func (w *worker) sortRows(t *tile, k int) (held, others []rowRun) {
	s, runs := &t.split, [2][]rowRun{w.rowRuns[0][:0], w.rowRuns[1][:0]}
	for m, band := 0, t.m/s.band; m < t.rows; band++ {
		floatRows := s.parts[band*s.segments+k/segment].floatRows
		for end := min(m+s.band, t.rows); m < end; m, floatRows = m+1, floatRows>>1 {
			kind := &runs[floatRows&1]
			if last := len(*kind) - 1; last >= 0 && (*kind)[last].first+(*kind)[last].count == m {
				(*kind)[last].count++
			} else {
				*kind = append(*kind, rowRun{m, 1})
			}
		}
	}
	return runs[0], runs[1]
}

// prepareSplit fills a segment of a band, and the same of the floats.
func (w *worker) prepareSplit(t *tile, band, first, count int) {
	s, padded := &t.split, quant.RoundUp(count, pieceDepth)
	index, rows := band*s.segments+first/segment, min(s.band, s.rows-band*s.band)
	part, strays := &s.parts[index], 0
	var values [bandRows][]float32
	part.digits, part.floatRows = 2, 0
	for i := range rows {
		m := band*s.band + i
		w.prepareRow(t, m, first, count)
		values[i] = view[float32](t.x.row(m))[first:][:padded]
		switch own := w.splitRow(s, values[i], m, first, 2); {
		case w.invariant && own > count/valuesPerInvariantStray:
			part.floatRows |= 1 << i
			clear(w.strayBits[i][:])
		case w.invariant:
		case s.inDigits && own > count/valuesPerStray:
			part.digits, strays = maxDigits, w.splitRow(s, values[i], m, first, maxDigits)
		default:
			strays += own
		}
	}
	if strays > rows*count/valuesPerStray {
		part.floatRows = 1<<rows - 1
		clear(part.starts[:])
		return
	}
	w.listStrays(s, part, s.strays[index*s.room:][:0:s.room], values[:rows])
}

// splitRow fills a segment of row m and its w.strayBits, and counts those.
func (w *worker) splitRow(s *splitX, values []float32, m, first, digits int) (strays int) {
	format, blocks, wholeBits := &w.mx, len(values)/s.block, digits*digitBits-2
	if s.block == quant.NVBlock {
		format = &w.nv
	}
	dst := s.data[m*s.stride+s.offset(first):]
	if s.inDigits {
		dst = s.data[maxDigits*m*s.stride+s.offset(first):]
	}
	format.maxima(w.largest[:], values, blocks)
	blockBytes := s.offset(s.block)
	for i, largest := range w.largest[:blocks] {
		// A factor below 1 could make a tiny value pass for a whole 0.
		shift := wholeBits - min(max(int(largest>>23)-127, leastSplitExponent), wholeBits)
		w.factors[i] = e8m0Values[quant.E8M0One+shift]
		binary.LittleEndian.PutUint32(dst[(i+1)*blockBytes-4:], math.Float32bits(e8m0Values[quant.E8M0One-shift-s.weightBits]))
	}
	strayBits, limit := &w.strayBits[m%s.band], float32(int32(0x7F7F7F)>>(digitBits*(maxDigits-digits)))
	clear(strayBits[:])
	if s.inDigits {
		format.splitDigits(dst, s.stride, view[byte](strayBits[:]), values, w.factors[:], limit, blocks)
		for digit := range digits {
			format.correctBlocks(dst[digit*s.stride:], blocks)
		}
	} else {
		format.splitInt16(dst, view[byte](strayBits[:]), values, w.factors[:], limit, blocks)
	}
	for _, word := range strayBits {
		strays += bits.OnesCount64(word)
	}
	return strays
}

// listStrays moves those of w.strayBits to list, step by step. Within a step the rows take turns, so that an addition
// need not wait for the one before it.
func (w *worker) listStrays(s *splitX, part *splitPart, list []stray, values [][]float32) {
	blockBits, weightUnit := bits.TrailingZeros(uint(s.block)), e8m0Values[quant.E8M0One-s.weightBits]
	part.starts[0] = 0
	for start := 0; start < len(values[0]); start += s.step {
		var next [bandRows]int // for each row, the first piece that may have strays left
		for listed := -1; listed < len(list); {
			listed = len(list)
			for row := range values {
				pieces := view[uint32](w.strayBits[row][:])[start/pieceDepth:][:s.step/pieceDepth]
				for next[row] < len(pieces) && pieces[next[row]] == 0 {
					next[row]++
				}
				if next[row] == len(pieces) {
					continue
				}
				piece := &pieces[next[row]]
				k := next[row]*pieceDepth + bits.TrailingZeros32(*piece)
				*piece &= *piece - 1
				one := stray{value: values[row][start+k] * weightUnit, row: uint32(row)}
				if s.inDigits {
					one.selector, one.weights = uint32(k%8*4), uint16(k/8*w.lanes())
				} else {
					one.selector, one.weights = 1<<(int16Order(k)%2*16), uint16(int16Order(k)/2*w.panel)
				}
				if !s.sharedScales {
					one.scales = uint16(k >> blockBits * w.panel)
				}
				list = append(list, one)
			}
		}
		part.starts[start/s.step+1] = int32(len(list))
	}
}
