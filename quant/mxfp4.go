package quant

import "math"

// Rounding picks a block's scale from its largest magnitude f * 2^e, 1 <= f < 2: the byte is e + 125 + bump.
type Rounding int

// The values are those of aiter's round_mode.
const (
	Floor Rounding = iota // never bumps
	RCeil                 // bumps when f > 1.5
	Even                  // bumps when f >= 1.75
	Ceil                  // bumps when f > 1
)

// Carry, added to the bits of a float32, carries into the exponent exactly when the rounding bumps.
func (r Rounding) Carry() uint32 {
	return [...]uint32{Floor: 0, RCeil: 0x3FFFFF, Even: 0x200000, Ceil: 0x7FFFFF}[r]
}

// LeastScale is the smallest scale byte of a block that is not all zeros.
func (r Rounding) LeastScale() int { return [...]int{Floor: 0, RCeil: 1, Even: 0, Ceil: 1}[r] }

// Scale returns the scale byte of a block whose largest magnitude has the given float32 bits.
func (r Rounding) Scale(largestBits uint32) byte {
	switch {
	case largestBits >= 0x7F800000:
		return E8M0NaN
	case largestBits == 0:
		return 0
	default:
		return byte(max(int((largestBits+r.Carry())>>23)-2, r.LeastScale()))
	}
}

// largestBits returns the bits of the largest magnitude. NaN counts as larger than infinity.
func largestBits(values []float32) uint32 {
	var largest uint32
	for _, v := range values {
		largest = max(largest, math.Float32bits(abs(v)))
	}
	return largest
}

// QuantizeBlock packs up to 32 values, an even number, into codes and returns their scale.
// A block that holds a NaN or an infinity gets the NaN scale and codes 0.
func QuantizeBlock(codes []byte, values []float32, rounding Rounding) byte {
	scale := rounding.Scale(largestBits(values))
	if scale == E8M0NaN {
		clear(codes[:len(values)/2])
	} else {
		packCodes(codes, values, float32(pow2(E8M0One-int(scale))))
	}
	return scale
}

func packCodes(codes []byte, values []float32, factor float32) {
	for i := range len(values) / 2 {
		codes[i] = EncodeE2M1(values[2*i]*factor) | EncodeE2M1(values[2*i+1]*factor)<<4
	}
}

// Quantize turns floats into MXFP4. Its outputs are contiguous.
type Quantize struct {
	X     Matrix // [rows, K]
	Codes Matrix // U8 [rows, K/2]
	// Scales is U8 [rows, ceil(K/32)], or padded to [RoundUp(rows, 256), RoundUp(ceil(K/32), 8)] with zeros.
	// Without it, elements are rounded at scale 1.
	Scales         Matrix
	ScalesShuffled bool // implies padding
	Rounding       Rounding
}

// Row is the reference for one row. It leaves the padding of Scales, which the caller clears first.
func (q *Quantize) Row(row int) {
	q.Store(row, func(k int) float32 { return q.X.Float(row, k) })
}

// Store quantizes one row of values that the caller computes.
func (q *Quantize) Store(row int, value func(k int) float32) {
	var buffer [MXBlock]float32
	for first := 0; first < 2*q.Codes.Cols; first += MXBlock {
		values := buffer[:min(MXBlock, 2*q.Codes.Cols-first)]
		for i := range values {
			values[i] = value(first + i)
		}
		if codes := q.Codes.From(row, first/2); q.Scales.Present() {
			q.Scales.Data[q.ScaleIndex(row, first/MXBlock)] = QuantizeBlock(codes, values, q.Rounding)
		} else {
			packCodes(codes, values, 1)
		}
	}
}

// ScaleIndex returns where in Scales.Data a block's scale goes.
func (q *Quantize) ScaleIndex(row, block int) int {
	if q.ScalesShuffled {
		return ShuffledScaleIndex(row, block, q.Scales.Cols)
	}
	return row*q.Scales.Cols + block
}
