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

// splitBlocks is written for AVX2 alone, whose vector holds the four digits of eight values.
func (m *machine) splitBlocks(f format) {
	const signature = "(dst []byte, digitStride int, values, factors []float32, blocks int, seen []uint32)"
	m.kernel("splitBlocks"+f.name, signature, func() {
		dst, values, factors := newRowCursor(pointer("dst"), integer("digitStride"), 4), pointer("values"), pointer("factors")
		evenFirst := m.load(m.table(func(i int) uint32 { return uint32(i%4*2 + i/4) }))
		byDigit := m.byteTable(func(i int) byte { return byte(i%4*4 + 3 - i/4) })
		joined := m.load(m.table(func(i int) uint32 { return uint32(i/2 + i%2*4) }))
		halves, bits, inexact := m.load(m.bits(0x808080)), m.zero(), m.zero()
		m.while(integer("blocks"), 1, func() {
			factor := m.broadcast(factors)
			for k := 0; k < f.block; k += 8 {
				const notEqual = U8(4)
				scaled := m.do(VMULPS, factor, m.do(VPERMPS, values.Offset(4*k), evenFirst))
				whole := m.do(VCVTTPS2DQ, scaled)
				VORPS(whole, bits, bits)
				VORPS(m.do(VCMPPS, notEqual, m.do(VCVTDQ2PS, whole), scaled), inexact, inexact)
				digits := m.do(VPERMD, m.do(VPSHUFB, byDigit, m.do(VXORPS, halves, m.do(VPADDD, halves, whole))), joined)
				lesser := XMM()
				VEXTRACTI128(U8(1), digits, lesser)
				for i, two := range []Op{digits.AsX(), lesser} {
					VMOVQ(two, dst.row(2*i).Offset(k))
					VMOVHPS(two, dst.row(2*i+1).Offset(k))
				}
			}
			dst.advance(f.block + 8)
			advance(values, 4*f.block)
			advance(factors, 4)
		})
		seen := pointer("seen")
		m.storeReduced(seen, bits, VORPS)
		m.storeReduced(seen.Offset(4), inexact, VORPS)
	})
}
