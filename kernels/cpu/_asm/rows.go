package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// conversions writes the kernels between 16-bit floats and float32.
func (m *machine) conversions() {
	convert := func(name, signature string, dstBytes, srcBytes int, one func(dst, src Mem)) {
		m.kernel(name, signature, func() {
			dst, src := pointer("dst"), pointer("src")
			m.while(integer("count"), 16, func() {
				for lane := 0; lane < 16; lane += m.lanes {
					one(dst.Offset(lane*dstBytes), src.Offset(lane*srcBytes))
				}
				advance(dst, 16*dstBytes)
				advance(src, 16*srcBytes)
			})
		})
	}
	const toEven = U8(0)
	const widen, narrow = "(dst []float32, src []byte, count int)", "(dst []byte, src []float32, count int)"
	convert("widenBF16", widen, 4, 2, func(dst, src Mem) { VMOVUPS(m.do(VPSLLD, U8(16), m.do(VPMOVZXWD, src)), dst) })
	convert("widenF16", widen, 4, 2, func(dst, src Mem) { VMOVUPS(m.do(VCVTPH2PS, src), dst) })
	convert("narrowF16", narrow, 2, 4, func(dst, src Mem) { VCVTPS2PH(toEven, m.load(src), dst) })
	convert("narrowBF16", narrow, 2, 4, func(dst, src Mem) {
		// The two minima strip the payload of a quiet NaN, which rounding could carry into the sign.
		v := m.do(VPMINUD, m.bits(0xFFC00000), m.do(VPMINSD, m.bits(0x7FC00000), m.load(src)))
		odd := m.do(VANDPS, m.bits(1), m.do(VPSRLD, U8(16), v))
		v = m.do(VPSRLD, U8(16), m.do(VPADDD, odd, m.do(VPADDD, m.bits(0x7FFF), v)))
		if m.wide {
			VPMOVDW(v, dst)
		} else {
			VPERMQ(U8(0b1000), m.do(VPACKUSDW, v, v), v)
			VMOVUPS(v.AsX(), dst)
		}
	})
}

func (m *machine) combine() {
	m.kernel("combine", "(sums, bias []float32, global, alpha, beta float32, count int)", func() {
		sums, bias := pointer("sums"), pointer("bias")
		global, alpha, beta := m.scalar("global"), m.scalar("alpha"), m.scalar("beta")
		m.while(integer("count"), m.lanes, func() {
			v := m.do(VMULPS, alpha, m.do(VMULPS, sums, global))
			VFMADD231PS(bias, beta, v)
			VMOVUPS(v, sums)
			advance(sums, m.bytes())
			advance(bias, m.bytes())
		})
	})
}

// norms writes the two passes of an RMS norm.
func (m *machine) norms() {
	m.kernel("addSquares", "(sums []float64, values []float32, count int)", func() {
		sums, values := pointer("sums"), pointer("values")
		partial := make([]vector, 32/m.lanes)
		for i := range partial {
			partial[i] = m.load(sums.Offset(i * m.bytes()))
		}
		m.while(integer("count"), 16, func() {
			for i, sum := range partial {
				v := m.do(VCVTPS2PD, values.Offset(i*m.bytes()/2))
				VFMADD231PD(v, v, sum)
			}
			advance(values, 4*16)
		})
		for i, sum := range partial {
			VMOVUPS(sum, sums.Offset(i*m.bytes()))
		}
	})
	m.kernel("weigh", "(values, weights []float32, factor float32, count int)", func() {
		values, weights, factor := pointer("values"), pointer("weights"), m.scalar("factor")
		m.while(integer("count"), m.lanes, func() {
			VMOVUPS(m.do(VMULPS, weights, m.do(VMULPS, values, factor)), values)
			advance(values, m.bytes())
			advance(weights, m.bytes())
		})
	})
}

func (m *machine) maxima(f format) {
	m.kernel("maxima"+f.name, "(dst []uint32, values []float32, blocks int)", func() {
		dst, values := pointer("dst"), pointer("values")
		magnitude := m.load(m.bits(0x7FFFFFFF))
		m.while(integer("blocks"), 1, func() {
			most := m.do(VANDPS, values, magnitude)
			for lane := m.lanes; lane < f.block; lane += m.lanes {
				VPMAXSD(m.do(VANDPS, values.Offset(4*lane), magnitude), most, most)
			}
			m.storeReduced(dst, most, VPMAXSD)
			advance(dst, 4)
			advance(values, 4*f.block)
		})
	})
}

// encode rounds to E2M1. The code of a magnitude r is the least of 2r, r + 2, r/2 + 4 and 7, rounded to even;
// adding 2^23 in the same instruction does that rounding and leaves the code in the low bits.
func (m *machine) encode(f format) {
	m.kernel("encode"+f.name, "(codes []byte, values, factors []float32, pieces int, ahead uintptr)", func() {
		codes, values, factors := pointer("codes"), pointer("values"), pointer("factors")
		ahead := Mem{Base: integer("ahead")}
		two, half := m.load(m.float(2)), m.load(m.float(0.5))
		m.while(integer("pieces"), 1, func() {
			var piece []vector
			var factor vector
			for lane := 0; lane < 32; lane += m.lanes {
				if lane%f.block == 0 {
					factor = m.broadcast(factors.Offset(lane / f.block * 4))
				}
				v := m.load(values.Offset(4 * lane))
				scale := VMULPS
				if f.name == "NV" {
					scale = VDIVPS
					VADDPS(m.float(0), v, v) // -0 becomes 0
				}
				r := m.do(scale, factor, m.do(VANDPS, m.bits(0x7FFFFFFF), v))
				low, code := m.load(r), m.do(VADDPS, m.float(1<<23+2), r)
				VFMADD213PS(m.float(1<<23), two, low)
				VFMADD213PS(m.float(1<<23+4), half, r)
				VPMINSD(m.do(VPMINSD, low, r), m.do(VPMINSD, m.float(1<<23+7), code), code)
				sign := m.do(VANDPS, m.bits(8), m.do(VPSRLD, U8(28), v))
				piece = append(piece, m.do(VORPS, sign, m.do(VANDPS, m.bits(7), code)))
			}
			m.storeNibbles(codes, piece)
			prefetch(ahead, 64)
			advance(codes, 16)
			advance(values, 4*32)
			advance(factors, 4*32/f.block)
		})
	})
}

// storeNibbles packs 32 lanes, each below 16, into 16 bytes.
func (m *machine) storeNibbles(dst Mem, v []vector) {
	if m.wide {
		for i := range v {
			VPMOVQB(m.do(VORPS, v[i], m.do(VPSRLQ, U8(28), v[i])), dst.Offset(8*i))
		}
		return
	}
	bytes := m.do(VPACKUSWB, m.do(VPACKUSDW, v[3], v[2]), m.do(VPACKUSDW, v[1], v[0]))
	pairs, high := m.do(VPMADDUBSW, m.bits(0x10011001), bytes), XMM()
	VPACKUSWB(pairs, pairs, pairs)
	VEXTRACTI128(U8(1), pairs, high)
	VPUNPCKLWD(high, pairs.AsX(), high)
	VMOVUPS(high, dst)
}

func (m *machine) expand(f format) {
	const signature = "(dst []float32, codes []byte, pieceStride int, scales []float32, global float32, pieces int)"
	m.kernel("expand"+f.name, signature, func() {
		dst, codes, scales := pointer("dst"), pointer("codes"), pointer("scales")
		table, global := m.load(m.e2m1Table()), m.scalar("global")
		nibbles := m.nibbleLoader(func(i int) int { return 4 * i })
		m.while(integer("pieces"), 1, func() {
			for lane := 0; lane < 32; lane += m.lanes {
				code := nibbles(codes.Offset(lane / 2))
				v := m.do(VPERMPS, table, code)
				if !m.wide { // eight lanes hold only the magnitudes
					VORPS(m.do(VANDPS, m.bits(1<<31), m.do(VPSLLD, U8(28), code)), v, v)
				}
				VMULPS(m.broadcast(scales.Offset(lane/f.block*4)), v, v)
				VMOVUPS(m.do(VMULPS, global, v), dst.Offset(4*lane))
			}
			ADDQ(argument("pieceStride"), codes.Base)
			advance(dst, 4*32)
			advance(scales, 4*32/f.block)
		})
	})
}
