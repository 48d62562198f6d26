package quant

import (
	"bytes"
	"math"
	"testing"
)

func filled(rows, cols int, b byte) Matrix {
	return NewMatrix(bytes.Repeat([]byte{b}, rows*cols), U8, rows, cols)
}

// ones is an MXFP4 operand whose every element is the value of its scale.
func ones(rows, k int, scale byte) Operand {
	codes, scales := filled(rows, k/2, 0x22), filled(rows, CeilDiv(k, 32), scale)
	return Operand{Format: MXFP4, Rows: rows, K: k, Data: codes, Scales: scales}
}

func TestEveryCodeAtEveryScale(t *testing.T) {
	codes := NewMatrix([]byte{0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE}, U8, 1, 8)
	for b := range 256 {
		for format, scale := range map[Format]float32{MXFP4: DecodeE8M0(byte(b)), NVFP4: DecodeE4M3(byte(b))} {
			source := Operand{Format: format, Rows: 1, K: 16, Data: codes, Scales: filled(1, 1, byte(b))}
			job := Dequantize{Source: source, Out: blank(F32, 1, 16)}
			job.Row(0)
			var want [16]float32
			for code, magnitude := range e2m1Magnitudes {
				want[code], want[code+8] = magnitude*scale, -magnitude*scale
			}
			startsWith(t, format.String(), job.Out, want[:]...)
		}
	}
}

func TestDequantizeParts(t *testing.T) {
	run := func(source Operand, global Matrix) Matrix {
		job := Dequantize{Source: source, Global: global, Out: blank(F32, 1, 2)}
		job.Row(0)
		return job.Out
	}
	codes, scales := filled(1, 1, 0xB7), NewMatrix([]byte{0x40, 255}, U8, 1, 2)
	startsWith(t, "codes", run(Operand{Format: MXFP4, Data: codes}, Matrix{}), 6, -1.5)
	startsWith(t, "scales", run(Operand{Format: MXFP4, Scales: scales}, Matrix{}), 0x1p-63, nan())
	startsWith(t, "global", run(Operand{Format: NVFP4, Data: codes, Scales: scales}, floats(F32, 1, 1, 10)), 120, -30)
}

func TestEveryAWQCodeAndZeroPoint(t *testing.T) {
	const scale = 1 + 0x1p-7 // most of its multiples must be rounded
	for pair := range uint32(256) {
		code, zero := pair%16, pair/16
		source := Operand{Format: AWQ, Rows: 8, K: 2, Group: 2, Data: blank(I32, 2, 1), Zeros: blank(I32, 1, 1)}
		source.Scales = floats(BF16, 1, 8, 1, 1, 1, scale)
		source.Data.SetWord(1, 0, code<<20)
		source.Zeros.SetWord(0, 0, zero<<20)
		job := Dequantize{Source: source, Out: blank(F32, 2, 8)}
		job.Row(1)
		fraction, exponent := math.Frexp((float64(code) - float64(zero)) * scale)
		equal(t, "weight", float64(job.Out.Float(1, 3)), math.Ldexp(math.RoundToEven(fraction*256), exponent-8))
	}
}

func TestShuffledOperand(t *testing.T) {
	o := Operand{Format: MXFP4, Rows: 32, K: 64, Shuffled: true, ScalesShuffled: true}
	o.Data, o.Scales = blank(U8, 2, 512), filled(1, 256, E8M0NaN)
	o.Data.Data[512+256+16+2], o.Scales.Data[64+4+1] = 0x50, 129
	equal(t, "element (17, 37)", o.Value(17, 37), 12)
}

func TestGemmElement(t *testing.T) {
	element := func(job Gemm, dtype DType) float32 {
		job.Out = blank(dtype, 1, 1)
		job.Element(0, 0)
		return job.Out.Float(0, 0)
	}
	equal(t, "extreme scales", element(Gemm{X: ones(1, 34, 0), W: ones(1, 34, 254), Alpha: 1}, BF16), 34)
	equal(t, "NaN scale", finite(element(Gemm{X: ones(1, 32, 255), W: ones(1, 32, 127), Alpha: 1}, F32)), false)

	large := Gemm{X: ones(1, 1024, 131), W: ones(1, 1024, 131), Alpha: 1}
	equal(t, "overflow", element(large, F16), infinity)
	large.Alpha = 0x1p-10
	equal(t, "alpha comes before rounding", element(large, F16), 256)

	dense := Gemm{X: Operand{Rows: 1, K: 2, Data: floats(F32, 1, 2, 0.125, 5)}, W: ones(1, 2, 128), Alpha: 2, Beta: -3}
	dense.Global, dense.Bias = floats(F32, 1, 1, 4), floats(BF16, 1, 1, 7)
	equal(t, "alpha, global and bias", element(dense, F32), 61)
}

func TestGemmQuantized(t *testing.T) {
	job := Gemm{X: Operand{Rows: 1, K: 2, Data: floats(F32, 1, 2, 7, 2.5)}, W: ones(1, 2, 127), QuantizeX: true}
	job.Alpha, job.Out = 1, blank(F32, 1, 1)
	quantize, packed := job.Quantized(make([]byte, job.QuantizedBytes()))
	quantize.Row(0)
	packed.Element(0, 0)
	startsWith(t, "7 rounds to 8 and 2.5 to 2", job.Out, 10)
}

func TestGemmBatch(t *testing.T) {
	job := Gemm{X: ones(2, 32, 127), W: ones(2, 32, 127), Alpha: 1, Out: blank(F16, 2, 1), Batches: 2}
	job.X.Data.Data[16], job.X.Scales.Data[1], job.W.Data.Data[17], job.W.Scales.Data[1] = 0, 128, 0, 130
	strides := &job.BatchStrides
	strides.X, strides.XScales, strides.W, strides.WScales, strides.Out = 16, 1, 16, 1, 1
	for index := range job.Batches {
		one := job.Batch(index)
		one.Element(0, 0)
	}
	startsWith(t, "results", job.Out, 32, 28*16)
}
