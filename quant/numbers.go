// Package quant defines the 4-bit number formats, their layouts in memory and the plain reference of each operator.
//
// An operator is a struct that describes one call. Its methods here are slow and obviously right; the back ends under
// kernels take the same structs. Nothing in this package checks arguments beyond Go's own bounds checks.
package quant

import "math"

const (
	// MXBlock is the number of consecutive elements that share an E8M0 scale.
	MXBlock = 32
	// NVBlock is the number of consecutive elements that share an E4M3 scale.
	NVBlock = 16

	// E8M0One is the scale byte that means 1.
	E8M0One = 127
	// E8M0NaN is the scale byte that means NaN.
	E8M0NaN = 255
	// E4M3NaN is the positive one of E4M3's two NaN bytes.
	E4M3NaN = 0x7F
	// E2M1Sign is the sign bit of a code.
	E2M1Sign = 8
)

// minifloat is a binary floating-point format with subnormals, without its sign and special values.
type minifloat struct{ fractionBits, bias int }

var (
	e2m1     = minifloat{1, 1}
	e4m3     = minifloat{3, 7}
	float16  = minifloat{10, 15}
	bfloat16 = minifloat{7, 127}
)

func (f minifloat) decode(bits uint32) float64 {
	exponent := max(int(bits>>f.fractionBits), 1)
	significand := int(bits) - (exponent-1)<<f.fractionBits
	return float64(significand) * pow2(exponent-f.bias-f.fractionBits)
}

// encode rounds |v| to nearest, ties to even, and returns at most limit.
func (f minifloat) encode(v float64, limit uint32) uint32 {
	v = math.Abs(v)
	exponent := max(int(math.Float64bits(v)>>52)-1023+f.bias, 1)
	if exponent > int(limit>>f.fractionBits) {
		return limit
	}
	significand := uint32(math.RoundToEven(v * pow2(f.bias+f.fractionBits-exponent)))
	return min(uint32(exponent-1)<<f.fractionBits+significand, limit)
}

func pow2(exponent int) float64 { return math.Float64frombits(uint64(exponent+1023) << 52) }

func signed(v float64, negative bool) float32 {
	if negative {
		v = -v
	}
	return float32(v)
}

func signBit(v float64) uint32 { return uint32(math.Float64bits(v) >> 63) }

func nan() float32 { return float32(math.NaN()) }

func finite(v float32) bool { return v-v == 0 }

func abs(v float32) float32 { return math.Float32frombits(math.Float32bits(v) &^ (1 << 31)) }

// DecodeE2M1 returns the value of the code in the low nibble.
func DecodeE2M1(code byte) float32 { return signed(e2m1.decode(uint32(code&7)), code&E2M1Sign != 0) }

// EncodeE2M1 rounds to the nearest code, ties to the even one, limited to 6. The sign is always kept.
// E2M1 has no NaN: it becomes 6 here, so quantizers must mark it in the scale.
func EncodeE2M1(v float32) byte { return byte(signBit(float64(v))<<3 | e2m1.encode(float64(v), 7)) }

// DecodeE8M0 returns 2^(b-127), or NaN for byte 255.
func DecodeE8M0(b byte) float32 {
	if b == E8M0NaN {
		return nan()
	}
	return float32(pow2(int(b) - E8M0One))
}

// DecodeE4M3 returns the value of a float8_e4m3fn byte.
func DecodeE4M3(b byte) float32 {
	if b&0x7F == E4M3NaN {
		return nan()
	}
	return signed(e4m3.decode(uint32(b&0x7F)), b >= 0x80)
}

// EncodeE4M3 rounds to the nearest float8_e4m3fn, ties to even, limited to 448.
func EncodeE4M3(v float32) byte {
	if v != v {
		return E4M3NaN
	}
	return byte(signBit(float64(v))<<7 | e4m3.encode(float64(v), 0x7E))
}

// DecodeBF16 widens a bfloat16.
func DecodeBF16(bits uint16) float32 { return math.Float32frombits(uint32(bits) << 16) }

// EncodeBF16 rounds to the nearest bfloat16, ties to even.
func EncodeBF16(v float64) uint16 { return encode16(bfloat16, v, 0x7F80) }

// DecodeF16 widens a float16.
func DecodeF16(bits uint16) float32 {
	switch magnitude := uint32(bits & 0x7FFF); {
	case magnitude > 0x7C00:
		return nan()
	case magnitude == 0x7C00:
		return signed(math.Inf(1), bits >= 0x8000)
	default:
		return signed(float16.decode(magnitude), bits >= 0x8000)
	}
}

// EncodeF16 rounds to the nearest float16, ties to even.
func EncodeF16(v float64) uint16 { return encode16(float16, v, 0x7C00) }

func encode16(f minifloat, v float64, infinity uint32) uint16 {
	if v != v {
		return 0x7FFF
	}
	return uint16(signBit(v)<<15 | f.encode(v, infinity))
}
