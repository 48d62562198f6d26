package quant

import (
	"math"
	"testing"
)

var (
	e2m1Magnitudes = [8]float32{0, 0.5, 1, 1.5, 2, 3, 4, 6}
	infinity       = float32(math.Inf(1))
	negativeZero   = math.Float32frombits(1 << 31)
)

// same tells -0 from 0, and counts all NaNs as equal.
func same(a, b float32) bool { return math.Float32bits(a) == math.Float32bits(b) || a != a && b != b }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// textbook decodes a sign, an exponent and a fraction, with no special values.
func textbook(bits, exponentBits, fractionBits int) float32 {
	bias := 1<<(exponentBits-1) - 1
	exponent := bits >> fractionBits % (1 << exponentBits)
	fraction := float64(bits%(1<<fractionBits)) / float64(int(1)<<fractionBits)
	v := math.Ldexp(1+fraction, exponent-bias)
	if exponent == 0 {
		v = math.Ldexp(fraction, 1-bias)
	}
	return float32(math.Copysign(v, -float64(bits>>(exponentBits+fractionBits))+0.5))
}

var floatFormats = []struct {
	name                       string
	exponentBits, fractionBits int
	largest                    int // the bits of the largest finite value
	hasInfinity                bool
	decode                     func(bits int) float32
	encode                     func(v float32) int
}{
	{"E2M1", 2, 1, 7, false,
		func(b int) float32 { return DecodeE2M1(byte(b)) },
		func(v float32) int { return int(EncodeE2M1(v)) }},
	{"E4M3", 4, 3, 0x7E, false,
		func(b int) float32 { return DecodeE4M3(byte(b)) },
		func(v float32) int { return int(EncodeE4M3(v)) }},
	{"F16", 5, 10, 0x7BFF, true,
		func(b int) float32 { return DecodeF16(uint16(b)) },
		func(v float32) int { return int(EncodeF16(float64(v))) }},
	{"BF16", 8, 7, 0x7F7F, true,
		func(b int) float32 { return DecodeBF16(uint16(b)) },
		func(v float32) int { return int(EncodeBF16(float64(v))) }},
}

func TestEveryValueDecodes(t *testing.T) {
	for _, f := range floatFormats {
		sign := 1 << (f.exponentBits + f.fractionBits)
		for bits := range 2 * sign {
			want := textbook(bits, f.exponentBits, f.fractionBits)
			if magnitude := bits % sign; magnitude == f.largest+1 && f.hasInfinity {
				want *= infinity
			} else if magnitude > f.largest {
				want = nan()
			}
			if got := f.decode(bits); !same(got, want) {
				t.Fatalf("%s %#x: got %g, want %g", f.name, bits, got, want)
			}
		}
	}
	for code, want := range e2m1Magnitudes {
		equal(t, "E2M1, with a high nibble to ignore", DecodeE2M1(byte(code)|0xF0), want)
	}
	equal(t, "the largest E4M3", DecodeE4M3(0x7E), 448)
	equal(t, "the least E4M3", DecodeE4M3(1), 0x1p-9)
}

func TestEveryTieRoundsToEven(t *testing.T) {
	for _, f := range floatFormats {
		sign := 1 << (f.exponentBits + f.fractionBits)
		check := func(v float32, want int) {
			if got, negative := f.encode(v), f.encode(-v); got != want || negative != want|sign {
				t.Fatalf("%s of %g and its negative: got %#x and %#x, want %#x", f.name, v, got, negative, want)
			}
		}
		for bits := range f.largest {
			tie := f.decode(bits)/2 + f.decode(bits+1)/2
			check(f.decode(bits), bits)
			check(math.Nextafter32(tie, 0), bits)
			check(tie, bits+bits%2)
			check(math.Nextafter32(tie, infinity), bits+1)
		}
		largest, beyond := f.decode(f.largest), f.largest
		if f.hasInfinity {
			beyond++
		}
		tie := largest + (largest-f.decode(f.largest-1))/2
		check(math.Nextafter32(tie, 0), f.largest)
		for _, v := range []float32{tie, math.MaxFloat32, infinity} {
			check(v, beyond)
		}
		if f.name != "E2M1" && !same(f.decode(f.encode(nan())), nan()) {
			t.Errorf("%s turns NaN into a number", f.name)
		}
	}
}

func TestFloat64IsRoundedOnce(t *testing.T) {
	// By way of float32 these would become ties, and round down.
	equal(t, "bf16", BF16.Round(1+0x1p-8+0x1p-40), 1+0x1p-7)
	equal(t, "f16", F16.Round(1+0x1p-11+0x1p-40), 1+0x1p-10)
}

func TestEveryE8M0(t *testing.T) {
	for b := range 255 {
		equal(t, "scale", float64(DecodeE8M0(byte(b))), math.Ldexp(1, b-127))
	}
	equal(t, "byte 255 is NaN", same(DecodeE8M0(255), nan()), true)
}
