package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The streaming kernels serve one row of x. They multiply the weights as those lie in memory and then add up each
// block across lanes, which for a single row is less work than transposing the weights first.
const streamedX = "(sums []float32, x []byte, plane int, "

// streamAhead is how many bytes ahead they prefetch.
const streamAhead = 4096

// blockDots loads its constants, and returns what emits the sums of a vector of consecutive blocks at codes.
// Its x gives the even (0) or odd (1) elements that go with the vector of codes at an offset.
func (m *machine) blockDots(f format) func(codes Mem, x func(offset, odd int) Op) vector {
	table, mask, ones := m.unsignedTable(), m.load(m.bits(0x0F0F0F0F)), m.load(m.bits(0x10001))
	// Packing interleaves the vectors in each 16 bytes, and this puts the blocks back in order.
	perPiece, perVector := 32/f.block, 8*m.lanes/f.block
	order := m.load(m.table(func(i int) uint32 {
		return uint32(i%perVector/perPiece*4 + i/perVector*perPiece + i%perPiece)
	}))
	return func(codes Mem, x func(int, int) Op) vector {
		var dots []vector
		for offset := 0; offset < m.lanes*f.block/2; offset += m.bytes() {
			if offset%64 == 0 {
				PREFETCHT1(codes.Offset(offset + streamAhead))
			}
			bytes := m.load(codes.Offset(offset))
			var dot vector
			for odd := range 2 {
				dot = m.addDot(dot, m.do(VPSHUFB, m.nibbleBytes(bytes, odd, mask), table), x(offset, odd), m.bits(0))
			}
			if !m.wide {
				VPMADDWD(ones, dot, dot)
			}
			dots = append(dots, dot)
		}
		for len(dots) > 1 {
			dots = append(dots[2:], m.do(VPMADDWD, ones, m.do(VPACKSSDW, dots[1], dots[0])))
		}
		return m.do(VPERMD, dots[0], order)
	}
}

// planes returns cursors over the elements and the corrections of x, and what finds the plane after either.
func planes() (elements, corrections Mem, next func(Mem) Mem) {
	elements, plane := pointer("x"), integer("plane")
	return elements, clone(elements.Idx(plane, 2)), func(p Mem) Mem { return p.Idx(plane, 1) }
}

// streamRows takes plain weights and scales. A lane owns a block.
func (m *machine) streamRows(f format) {
	const signature = streamedX + "codes []byte, codeStride int, scales []byte, scaleStride, rows, blocks int)"
	m.kernel("streamRows"+f.name, signature, func() {
		sums, codeRow, scaleRow, blockDots := pointer("sums"), pointer("codes"), pointer("scales"), m.blockDots(f)
		decode := map[string]func(vector) vector{"MX": m.e8m0, "NV": m.e4m3}[f.name]
		m.while(integer("rows"), 1, func() {
			elements, corrections, next := planes()
			codes, scales, sum := clone(codeRow), clone(scaleRow), m.load(m.bits(0))
			m.while(integer("blocks"), m.lanes, func() {
				dots := blockDots(codes, func(offset, odd int) Op {
					return []Mem{elements, next(elements)}[odd].Offset(offset)
				})
				PREFETCHT0(scales.Offset(streamAhead / 4))
				scale := m.do(VMULPS, next(corrections), decode(m.do(VPSLLD, U8(24), m.do(VPMOVZXBD, scales))))
				VFMADD231PS(m.do(VCVTDQ2PS, m.do(VPADDD, corrections, dots)), scale, sum)
				advance(codes, m.lanes*f.block/2)
				advance(elements, m.lanes*f.block/2)
				advance(corrections, m.bytes())
				advance(scales, m.lanes)
			})
			m.storeReduced(sums, sum, VADDPS)
			advance(sums, 4)
			ADDQ(argument("codeStride"), codeRow.Base)
			ADDQ(argument("scaleStride"), scaleRow.Base)
		})
	})
}

// streamGroup takes 16 shuffled rows of MXFP4 and a panel's decoded scales. A lane owns a row.
func (m *machine) streamGroup() {
	m.kernel("streamGroup", streamedX+"first int, codes []byte, scales []float32, blocks int)", func() {
		sums, codes, scales, blockDots := pointer("sums"), pointer("codes"), pointer("scales"), m.blockDots(formats[0])
		elements, corrections, next := planes()
		first := integer("first")
		LEAQ(corrections.Idx(first, 4), corrections.Base)
		SHLQ(U8(4), first)
		ADDQ(first, elements.Base)
		partial, nextPartial := m.partials(sums)
		m.while(integer("blocks"), 1, func() {
			x := [2]vector{m.broadcastPiece(elements), m.broadcastPiece(next(elements))}
			correction, unit := m.broadcast(corrections), m.broadcast(next(corrections))
			for i := range 16 / m.lanes {
				dots := blockDots(codes.Offset(i*16*m.lanes), func(_, odd int) Op { return x[odd] })
				scale := m.do(VMULPS, scales.Offset(i*m.bytes()), unit)
				m.addProduct(partial.Offset(i*m.bytes()), m.do(VCVTDQ2PS, m.do(VPADDD, correction, dots)), scale)
			}
			nextPartial()
			advance(codes, 256)
			advance(elements, 16)
			advance(corrections, 4)
			advance(scales, 2*m.bytes())
		})
	})
}

// partials returns the first of as many rows of a panel's sums as there are lanes, and what emits the step to the
// next, round and round.
func (m *machine) partials(sums Mem) (row Mem, next func()) {
	offset := GP64()
	XORQ(offset, offset)
	return sums.Idx(offset, 1), func() {
		ADDQ(U32(2*m.bytes()), offset)
		ANDQ(U32(2*m.bytes()*m.lanes-1), offset)
	}
}

func (m *machine) broadcastPiece(from Mem) vector {
	if m.wide {
		return m.do(VBROADCASTI32X4, from)
	}
	v := m.vector()
	VBROADCASTI128(from, v)
	return v
}
