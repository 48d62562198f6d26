package cpu

import (
	"math/bits"

	"aiter_go/quant"
)

// A few rows of 16-bit activations are split, without any rounding, into rows of digits in base 256 that share an
// exponent in each block. Three or four rows of the integer kernel are faster than decoding the weights to floats.
const (
	maxDigits = 4
	digitBits = 8
	// splitBits is how far the last digit's unit lies below the leading bit of a block's largest value.
	splitBits = maxDigits*digitBits - 3
	// leastSplitExponent keeps that unit, times any E4M3 scale, a normal number.
	leastSplitExponent = -60
)

// digitRows holds digit d of row m in its row d * rows + m, so that the leading digits of all rows lie together.
type digitRows struct {
	activations
	rows int
	// needed[segment * rows + m] is the number of digits that a segment needs, or more than maxDigits.
	needed []byte
}

// rowsNeeded returns how many rows of digits make up the segment at element k, or 0 if only floats can hold it.
func (d *digitRows) rowsNeeded(k int) int {
	var most byte
	for _, digits := range d.needed[k/segment*d.rows:][:d.rows] {
		most = max(most, digits)
	}
	if most > maxDigits {
		return 0
	}
	return int(most) * d.rows
}

// split fills one row's segment of d from values, which are padded to whole pieces.
func (w *worker) split(format *blockKernels, d *digitRows, values []float32, row, first int) {
	blocks, needed := len(values)/d.block, &d.needed[first/segment*d.rows+row]
	dst, digitStride := d.data[row*d.stride+d.offset(first):], d.rows*d.stride
	*needed = maxDigits + 1
	format.maxima(w.largest[:], values, blocks)
	for i, largest := range w.largest[:blocks] {
		exponent := int(largest>>23) - 127
		if largest == 0 {
			exponent = 0
		}
		if exponent < leastSplitExponent || exponent > splitBits {
			return
		}
		w.factors[i] = e8m0Values[quant.E8M0One+splitBits-exponent]
		for digit := range maxDigits {
			unit := exponent - splitBits + digitBits*(maxDigits-1-digit)
			intBlockAt(dst[digit*digitStride:], i, d.block).setHalfUnit(e8m0Values[quant.E8M0One+unit-1])
		}
	}
	seen := w.largest[:2]
	if format.splitBlocks(dst, digitStride, values, w.factors[:], blocks, seen); seen[1] != 0 {
		return
	}
	for digit := range maxDigits {
		format.correctBlocks(dst[digit*digitStride:], blocks)
	}
	*needed = byte(max(maxDigits-bits.TrailingZeros32(seen[0])/digitBits, 1))
}

// addDigits folds the sums of the lesser digits into those of the leading ones.
func (w *worker) addDigits(t *tile) {
	for row := (maxDigits-1)*t.rows - 1; row >= 0; row-- {
		w.combine(w.sums[row*t.sumStride:], w.sums[(row+t.rows)*t.sumStride:], 1, 1, 1, t.sumStride)
	}
}
