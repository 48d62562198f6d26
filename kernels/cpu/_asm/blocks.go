package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// roundBlocks is written for AVX2 alone, whose vector holds the bytes of a piece.
func (m *machine) roundBlocks(f format) {
	m.kernel("roundBlocks"+f.name, "(dst []byte, values, factors []float32, pieces int)", func() {
		dst, values, factors := pointer("dst"), pointer("values"), pointer("factors")
		unpacked := m.load(m.table(func(i int) uint32 { return uint32(i/2 + i%2*4) }))
		evenFirst := m.byteTable(func(i int) byte { return byte(i/8*8 + i%4*2 + i%8/4) })
		m.while(integer("pieces"), 1, func() {
			var v [4]vector
			for i := range v {
				factor := m.broadcast(factors.Offset(8 * i / f.block * 4))
				v[i] = m.do(VCVTPS2DQ, m.do(VMULPS, values.Offset(i*m.bytes()), factor))
			}
			bytes := m.do(VPACKSSWB, m.do(VPACKSSDW, v[3], v[2]), m.do(VPACKSSDW, v[1], v[0]))
			bytes = m.do(VPSHUFB, evenFirst, m.do(VPERMD, bytes, unpacked))
			VMOVUPS(bytes.AsX(), dst)
			VEXTRACTI128(U8(1), bytes, dst.Offset(16+16/f.block*8))
			advance(dst, 32/f.block*(f.block+8))
			advance(values, 4*32)
			advance(factors, 4*32/f.block)
		})
	})
}

// correctBlocks writes what addDot starts from: for AVX2 a 16-bit sum for each half of a word.
func (m *machine) correctBlocks(f format) {
	m.kernel("correctBlocks"+f.name, "(x []byte, blocks int)", func() {
		x, offsets, zero := pointer("x"), m.load(m.bits(weightOffset*0x01010101)), m.zero()
		m.while(integer("blocks"), 1, func() {
			bytes := m.zero()
			if f.block == 32 {
				VMOVUPS(x, bytes.AsY())
			} else {
				VMOVUPS(x, bytes.AsX())
			}
			sums := m.do(VPSUBW, m.do(VPMADDUBSW, bytes, offsets), zero)
			if m.wide {
				VPMADDWD(m.bits(0x10001), sums, sums)
			}
			m.storeReduced(x.Offset(f.block), sums, pick(m, VPADDW, VPADDD))
			advance(x, f.block+8)
		})
	})
}
