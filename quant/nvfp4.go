package quant

import "math"

// QuantizeNVFP4 turns floats into NVFP4 by ModelOpt's recipe, all in float32. Its outputs are contiguous.
// A block that holds a NaN or an infinity gets the NaN scale and codes 0, and leaves the other blocks alone.
type QuantizeNVFP4 struct {
	X      Matrix // [rows, K], K a multiple of 16
	Codes  Matrix // U8 [rows, K/2]
	Scales Matrix // U8 [rows, K/16]
	Global Matrix // F32 [1, 1]
	// FindGlobal makes Global an output: GlobalScale of the largest finite magnitude in X.
	FindGlobal bool
}

// GlobalScale returns the scale that maps a tensor's largest magnitude to the largest NVFP4 value, 6 * 448.
func GlobalScale(largest float32) float32 {
	if global := largest / 2688; global > 0 {
		return global
	}
	return 1
}

// Largest returns the largest finite magnitude in one row of X.
func (q *QuantizeNVFP4) Largest(row int) float32 {
	var largest float32
	for k := range q.X.Cols {
		if v := q.X.Float(row, k); finite(v) {
			largest = max(largest, abs(v))
		}
	}
	return largest
}

// Row is the reference for one row, once Global is known.
func (q *QuantizeNVFP4) Row(row int) {
	var values [NVBlock]float32
	for block := range q.Scales.Cols {
		for i := range values {
			values[i] = q.X.Float(row, block*NVBlock+i)
		}
		q.Scales.From(row, block)[0] = QuantizeNVBlock(q.Codes.From(row, block*NVBlock/2), &values, q.Global.Float(0, 0))
	}
}

// NVScale returns the scale byte of a block with the given largest magnitude.
func NVScale(largest, global float32) byte {
	ideal := largest / (6 * global)
	if !finite(largest) || ideal != ideal {
		return E4M3NaN
	}
	if ideal == 0 {
		ideal = 1
	}
	return EncodeE4M3(max(ideal, 0x1p-9))
}

// QuantizeNVBlock packs 16 values into codes and returns their scale.
func QuantizeNVBlock(codes []byte, values *[NVBlock]float32, global float32) byte {
	clear(codes[:NVBlock/2])
	scale := NVScale(math.Float32frombits(largestBits(values[:])), global)
	if scale == E4M3NaN {
		return scale
	}
	step := DecodeE4M3(scale) * global
	for i, v := range values {
		if v != 0 { // unlike MXFP4, the recipe drops the sign of -0
			codes[i/2] |= EncodeE2M1(v/step) << (i % 2 * 4)
		}
	}
	return scale
}
