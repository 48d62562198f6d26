package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// scaleDecoders writes the kernels that turn a panel's scale bytes into floats, eight blocks at a time.
func (m *machine) scaleDecoders() {
	// locate says in which vector of words, and in which of their bytes, the scales of a block and a first row lie.
	type locator func(block, row int) (offset, index int)
	// A decoder's body gets the bytes, and what emits the floats from a function of each lane's top byte, below which
	// are zeros.
	decoder := func(name string, step int, locate locator, body func(src Mem, emit func(func(vector) vector))) {
		m.kernel(name, "(dst []float32, src []byte, blocks int, skip uint32, ahead uintptr)", func() {
			dst, src, ahead := pointer("dst"), pointer("src"), Mem{Base: integer("ahead")}
			skip := m.do(VPSLLD, U8(24), m.scalar("skip"))
			toTop := map[int]vector{}
			for index := range 4 {
				toTop[index] = m.do(VPADDD, m.table(func(lane int) uint32 { return uint32(lane%4*4+index)<<24 | 0x808080 }), skip)
			}
			m.while(integer("blocks"), 8, func() {
				body(src, func(decode func(vector) vector) {
					loaded := map[int]vector{}
					for i := range 16 {
						if i*m.lanes%64 == 0 {
							PREFETCHT1(ahead.Offset(i * m.lanes))
						}
						offset, index := locate(i/2, i%2*m.lanes)
						if loaded[offset] == nil {
							loaded[offset] = m.load(src.Offset(offset))
						}
						VMOVUPS(decode(m.do(VPSHUFB, toTop[index], loaded[offset])), dst.Offset(i*m.bytes()))
					}
				})
				advance(ahead, 16*m.lanes)
				advance(src, step)
				advance(dst, 16*m.bytes())
			})
		})
	}
	gathered := func(block, row int) (int, int) { return block/4*2*m.bytes() + 4*row, block % 4 }
	shuffled := func(block, row int) (int, int) { return block%4*64 + row%16*4, block/4*2 + row/16 }
	e8m0 := func(_ Mem, emit func(func(vector) vector)) { emit(m.e8m0) }
	decoder("scalesE8M0", 4*m.bytes(), gathered, e8m0)
	decoder("scalesShuffled", 256, shuffled, e8m0)
	decoder("scalesE4M3", 4*m.bytes(), gathered, func(src Mem, emit func(func(vector) vector)) {
		m.testNormalE4M3(src, 4)
		m.either(JNE, func() { emit(m.normalE4M3) }, func() { emit(m.e4m3) })
	})
}

// testNormalE4M3 sets the zero flag if all bytes of some vectors are positive normal numbers, as most scales are.
func (m *machine) testNormalE4M3(src Mem, vectors int) {
	one := m.load(m.bits(0x01010101))
	least := m.do(VPADDB, src, one) // NaN wraps round to below 0
	for i := 1; i < vectors; i++ {
		VPMINSB(m.do(VPADDB, src.Offset(i*m.bytes()), one), least, least)
	}
	VPSUBSB(m.bits(0x09090909), least, least)
	signs := GP64()
	if m.wide {
		mask := K()
		VPMOVB2M(least, mask)
		KMOVQ(mask, signs)
	} else {
		VPMOVMSKB(least, signs.As32())
	}
	TESTQ(signs, signs)
}

// e8m0, normalE4M3 and e4m3 decode the scale in the top byte of each lane.
func (m *machine) e8m0(top vector) vector {
	return m.do(VPMAXSD, m.float(0x1p-127), m.do(VPSRLD, U8(1), top))
}

func (m *machine) normalE4M3(top vector) vector {
	return m.do(VPADDD, m.bits(120<<23), m.do(VPSRLD, U8(4), top))
}

func (m *machine) e4m3(top vector) vector {
	// Read as a normal number n, a subnormal is 2n - 2^-6. That is more than n for all the others.
	magnitude := m.do(VANDPS, m.bits(0x7F000000), top)
	normal := m.normalE4M3(magnitude)
	v := m.do(VMINPS, normal, m.do(VSUBPS, m.float(0x1p-6), m.do(VADDPS, normal, normal)))
	nan := m.do(VPSRAD, U8(31), m.do(VPADDD, m.bits(0x01000000), magnitude))
	return m.do(VORPS, nan, m.do(VORPS, v, m.do(VANDPS, m.bits(1<<31), top)))
}
