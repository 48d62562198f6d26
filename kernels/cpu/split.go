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
	blocks := quant.CeilDiv(len(values), d.block)
	format.maxima(w.largest[:], values, blocks)
	needed := byte(1)
	for i, largest := range w.largest[:blocks] {
		var to [maxDigits]intBlock
		for digit := range to {
			to[digit] = intBlockAt(d.row(digit*d.rows+row), first/d.block+i, d.block)
		}
		needed = max(needed, splitBlock(&to, values[i*d.block:][:d.block], largest))
	}
	d.needed[first/segment*d.rows+row] = needed
	for digit := range maxDigits {
		format.correctBlocks(d.row(digit*d.rows + row)[d.offset(first):], blocks)
	}
}

// splitBlock returns the number of digits that the values need.
func splitBlock(to *[maxDigits]intBlock, values []float32, largest uint32) byte {
	const halves = 0x808080 // make the lesser digits unsigned
	exponent := int(largest>>23) - 127
	if largest == 0 {
		exponent = 0
	}
	if exponent < leastSplitExponent || exponent > splitBits {
		return maxDigits + 1
	}
	factor := e8m0Values[quant.E8M0One+splitBits-exponent]
	var seen int32
	for k, v := range values {
		scaled := v * factor
		whole := int32(scaled)
		if float32(whole) != scaled {
			return maxDigits + 1
		}
		seen |= whole
		digits, at := (whole+halves)^halves, intOrder(k)
		to[0][at], to[1][at], to[2][at], to[3][at] = byte(digits>>24), byte(digits>>16), byte(digits>>8), byte(digits)
	}
	for digit, unit := maxDigits-1, 1/factor; digit >= 0; digit, unit = digit-1, unit*(1<<digitBits) {
		to[digit].setHalfUnit(unit / 2)
	}
	return byte(max(maxDigits-bits.TrailingZeros32(uint32(seen))/digitBits, 1))
}

// addDigits folds the sums of the lesser digits into those of the leading ones.
func (w *worker) addDigits(t *tile) {
	for row := (maxDigits-1)*t.rows - 1; row >= 0; row-- {
		w.combine(w.sums[row*t.sumStride:], w.sums[(row+t.rows)*t.sumStride:], 1, 1, 1, t.sumStride)
	}
}
