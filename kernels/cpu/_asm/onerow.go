package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

const maxDigits = 3

// digitDirect multiplies one row of activations, given as rows of digits.
func (m *machine) digitDirect(f format) {
	const signature = "(sums []float32, words []uint32, x []byte, xStride, digits int, scales []float32, " + fp4Source
	m.kernel("digitDirect"+f.name, signature, func() {
		for digits := 2; digits <= maxDigits; digits++ {
			CMPQ(argument("digits"), U32(digits))
			m.unless(JNE, func() { m.oneRow(f, digits) })
		}
	})
}

// oneRow emits a direct product of one row in so many digits. With more than one it also stores the words.
//
// A piece is one long chain of dependent instructions, of which a Zen 3 can hold only two. So a block's sum is scaled
// during the next block, and AVX2 loads a piece during the one before: 19 cycles for a piece in place of 23.
func (m *machine) oneRow(f format, digits int) {
	x, scales := newRowCursor(pointer("x"), integer("xStride"), digits), pointer("scales")
	var words Mem
	if digits > 1 {
		words = pointer("words")
	}
	sum, decode := m.load(pointer("sums")), m.byteDecoder(weightOffset)
	dots, factor := make([]vector, digits), m.load(m.bits(1<<31)) // adding -0 changes no sum
	for i := range dots {
		dots[i] = m.zero()
	}
	m.eachPieceEarly(func(word func(int) vector, loadNext func()) {
		for block := range 32 / f.block {
			at := func(digit, offset int) Mem { return x.row(digit).Offset(block*(f.block+8) + offset) }
			previous := m.joinDigits(dots)
			for digit, dot := range dots {
				VBROADCASTSS(at(digit, f.block), dot)
			}
			for i := range f.block / 8 {
				index := block*f.block/8 + i
				if index == 3 {
					loadNext()
				}
				codes := word(index)
				if digits > 1 {
					VMOVUPS(codes, words.Offset(index*m.bytes()))
				}
				for odd := range 2 {
					w := decode(codes, odd)
					for digit, dot := range dots {
						m.addDotOf(dot, w, at(digit, 8*i+4*odd))
					}
				}
				if i == 0 {
					VFMADD231PS(previous(), factor, sum)
				}
			}
			VMULPS(scales.Offset(block*2*m.bytes()), m.broadcast(at(0, f.block+4)), factor)
		}
		if digits > 1 {
			advance(words, 4*m.bytes())
		}
		advance(scales, 32/f.block*2*m.bytes())
		x.advance(32 / f.block * (f.block + 8))
	})
	VFMADD231PS(m.joinDigits(dots)(), factor, sum)
	VMOVUPS(sum, pointer("sums"))
}

// joinDigits reads the dot products of a block's digits, and returns what emits their value as floats.
func (m *machine) joinDigits(dots []vector) func() vector {
	times := func(dot vector, shift int) vector {
		if m.wide {
			return m.do(VPSLLD, U8(shift), dot)
		}
		return m.do(VPMADDWD, m.bits(0x10001<<shift), dot)
	}
	if len(dots) == 1 && m.wide {
		v := m.dotToFloat(dots[0])
		return func() vector { return v }
	}
	low := dots[0]
	if !m.wide {
		low = times(low, 0)
	}
	if len(dots) > 1 {
		low = m.do(VPADDD, low, times(dots[1], 8))
	}
	if len(dots) < 3 {
		return func() vector { return m.do(VCVTDQ2PS, low) }
	}
	v := m.do(VCVTDQ2PS, low)
	VFMADD231PS(m.float(1<<16), m.dotToFloat(dots[2]), v)
	return func() vector { return v }
}
