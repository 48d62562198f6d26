package quant

import (
	"fmt"
	"math"
	"testing"
)

func blank(dtype DType, rows, cols int) Matrix {
	return NewMatrix(make([]byte, rows*cols*dtype.Bytes()), dtype, rows, cols)
}

// floats makes a matrix of the values in row-major order, and then zeros.
func floats(dtype DType, rows, cols int, values ...float32) Matrix {
	m := blank(dtype, rows, cols)
	for i, v := range values {
		m.SetFloat(i/cols, i%cols, float64(v))
	}
	return m
}

// startsWith compares the first values of a matrix, in row-major order.
func startsWith(t *testing.T, what string, m Matrix, values ...float32) {
	t.Helper()
	for i, want := range values {
		if got := m.Float(i/m.Cols, i%m.Cols); !same(got, want) {
			t.Errorf("%s, element %d: got %g, want %g", what, i, got, want)
		}
	}
}

// hexCodes lists codes in the order of their elements.
func hexCodes(packed []byte) (text string) {
	for _, pair := range packed {
		text += fmt.Sprintf("%x%x", pair&15, pair>>4)
	}
	return text
}

func TestScaleOfEveryExponent(t *testing.T) {
	above := func(f float32) float32 { return math.Nextafter32(f, 2) }
	for _, f := range []float32{1, above(1), 1.5, above(1.5), math.Nextafter32(1.75, 0), 1.75, math.Nextafter32(2, 0)} {
		for rounding, bumps := range map[Rounding]bool{Floor: false, RCeil: f > 1.5, Even: f >= 1.75, Ceil: f > 1} {
			for e := -140; e <= 127; e++ {
				want := e + 125
				if bumps {
					want++
				}
				if want = max(want, 0); rounding == RCeil || rounding == Ceil {
					want = max(want, 1)
				}
				largest := float32(math.Ldexp(float64(f), e))
				got := rounding.Scale(math.Float32bits(largest))
				equal(t, fmt.Sprint("rounding ", rounding, " of ", largest), int(got), want)
			}
			equal(t, "zero", rounding.Scale(0), 0)
		}
	}
}

func TestQuantizeBlock(t *testing.T) {
	for _, c := range []struct {
		name   string
		values []float32
		scale  byte
		codes  string
	}{
		{"ties", []float32{6, .25, .75, 1.25, 1.75, 2.5, 3.5, 5, -1.25, .25 + 0x1p-25}, 127, "70224466a1"},
		{"signs", []float32{-6.9, -0.1, negativeZero, 0}, 127, "f880"},
		{"bump", []float32{7, 1}, 128, "61"},
		{"subnormal", []float32{0x1p-127, -0x1p-128}, 0, "29"},
		{"largest", []float32{math.MaxFloat32, 0x1p126}, 253, "62"},
		{"NaN", []float32{1, nan()}, 255, "00"},
		{"infinity", []float32{-infinity, -1}, 255, "00"},
	} {
		codes := counting(len(c.values) / 2)
		equal(t, c.name+" scale", QuantizeBlock(codes, c.values, Even), c.scale)
		equal(t, c.name+" codes", hexCodes(codes), c.codes)
	}
}

func TestQuantizeRaggedRowInEachLayout(t *testing.T) {
	x := floats(BF16, 2, 34)
	x.SetFloat(1, 0, 3)
	x.SetFloat(1, 33, -32)
	for _, c := range []struct {
		scales        Matrix
		shuffled      bool
		first, second int
	}{{blank(U8, 2, 2), false, 2, 3}, {blank(U8, 256, 8), false, 8, 9}, {blank(U8, 256, 8), true, 4, 68}} {
		job := Quantize{X: x, Codes: blank(U8, 2, 17), Scales: c.scales, ScalesShuffled: c.shuffled, Rounding: Even}
		job.Row(1)
		equal(t, "scales", [2]byte{c.scales.Data[c.first], c.scales.Data[c.second]}, [2]byte{126, 130})
		equal(t, "codes", [2]byte{job.Codes.Byte(1, 0), job.Codes.Byte(1, 16)}, [2]byte{0x07, 0xE0})
	}
	unscaled := Quantize{X: floats(F32, 1, 4, 100, -0.3, 2.5, 0.25), Codes: blank(U8, 1, 2)}
	unscaled.Row(0)
	equal(t, "codes without scales", hexCodes(unscaled.Codes.Data), "7940")
}

func TestQuantizeNVBlock(t *testing.T) {
	for _, c := range []struct {
		name   string
		values [NVBlock]float32
		global float32
		scale  byte
		codes  string
	}{
		{"ties", [NVBlock]float32{12, 0.5, 1.5, -5, 10, -0.1}, 2, 0x38, "702c68"},
		{"zeros get scale 1", [NVBlock]float32{negativeZero}, 1, 0x38, "000000"},
		{"the rounded scale divides", [NVBlock]float32{6.3, 1.3}, 1, 0x38, "730000"},
		{"least scale", [NVBlock]float32{0x1p-10}, 1, 1, "100000"},
		{"largest scale", [NVBlock]float32{1e6, 448}, 1, 0x7E, "720000"},
		{"infinity", [NVBlock]float32{1, infinity}, 1, E4M3NaN, "000000"},
	} {
		codes := counting(NVBlock / 2)
		equal(t, c.name+" scale", QuantizeNVBlock(codes, &c.values, c.global), c.scale)
		equal(t, c.name+" codes", hexCodes(codes), c.codes+"0000000000")
	}
}

func TestQuantizeNVFP4Row(t *testing.T) {
	job := QuantizeNVFP4{X: floats(F32, 1, 32, nan(), infinity), Codes: blank(U8, 1, 16), Scales: blank(U8, 1, 2)}
	job.X.SetFloat(0, 17, -1344)
	job.Global = floats(F32, 1, 1, GlobalScale(job.Largest(0)))
	job.Row(0)
	startsWith(t, "global", job.Global, 0.5)
	equal(t, "scales", [2]byte(job.Scales.Data), [2]byte{E4M3NaN, 0x7E})
	equal(t, "codes", job.Codes.Data[8], 0xF0)
	equal(t, "global of zeros", GlobalScale(0), 1)
}

func TestQuantizeAWQ(t *testing.T) {
	job := QuantizeAWQ{Codes: blank(I32, 4, 1), Scales: blank(F16, 1, 8), Zeros: blank(I32, 1, 1), Group: 4}
	job.W = floats(F32, 8, 4,
		-2, 5.5, 0.25, 0.75, // step 1/2, zero point 4, and two ties
		15, 3, 1, 2, // zero lies in the span
		-30, -2, -4, -8,
		1, nan(), 2, 3)
	job.Column(0)
	startsWith(t, "scales", job.Scales, 0.5, 1, 2, nan(), F16.Round(1e-5/15))
	equal(t, "zero points", job.Zeros.Word(0, 0), 0x000000F4)
	for k, want := range []uint32{0x000F0000, 0x000300EF, 0x000100D4, 0x000200B6} {
		equal(t, "codes", job.Codes.Word(k, 0), want)
	}
}

func TestNormQuantize(t *testing.T) {
	job := NormQuantize{Quantize: Quantize{Codes: blank(U8, 1, 2), Scales: blank(U8, 1, 1), Rounding: Even}}
	job.First = Norm{
		X: floats(BF16, 1, 4, 1, -1, 0, 3), Residual: floats(BF16, 1, 4, 1, -1, 0, -1),
		Weight: floats(F32, 1, 4, 6, 1, 1, 2), Epsilon: 1, Out: blank(BF16, 1, 4), Sum: blank(BF16, 1, 4),
	}
	job.Second = Norm{X: floats(F16, 1, 2, 4, -4), Weight: floats(F16, 1, 2, 3, 5), Out: blank(F16, 1, 2)}
	job.Row(0)
	startsWith(t, "sum", job.First.Sum, 2, -2, 0, 2)
	startsWith(t, "norm", job.First.Out, 6, -1, 0, 2)
	startsWith(t, "second norm", job.Second.Out, 3, -5)
	equal(t, "codes", hexCodes(job.Codes.Data), "7a04")
	equal(t, "scale", job.Scales.Data[0], 127)
}

func TestActivations(t *testing.T) {
	for activation, formula := range map[Activation]func(x float64) float64{
		SiLU:     func(x float64) float64 { return x * (1 + math.Tanh(x/2)) / 2 },
		GELU:     func(x float64) float64 { return x * (1 + math.Erf(x/math.Sqrt2)) / 2 },
		GELUTanh: func(x float64) float64 { return x * (1 + math.Tanh(0.7978845608028654*(x+0.044715*x*x*x))) / 2 },
	} {
		for _, x := range []float32{-1000, -3, -0.5, 0, 0.125, 2, 1000} {
			got, want := float64(activation.Apply(x)), formula(float64(x))
			if !(math.Abs(got-want) <= 1e-7*math.Abs(want)) {
				t.Errorf("activation %d of %g: got %g, want %g", activation, x, got, want)
			}
		}
	}
}

func TestGatedQuantize(t *testing.T) {
	x := floats(F32, 1, 8, 32, 32, 0, -200, 0.375, -0.125, 9, 9)
	job := GatedQuantize{Quantize: Quantize{X: x, Codes: blank(U8, 1, 2), Scales: blank(U8, 1, 1), Rounding: Even}}
	job.Row(0)
	equal(t, "codes", hexCodes(job.Codes.Data), "7c08")
	equal(t, "scale", job.Scales.Data[0], 128)
}
