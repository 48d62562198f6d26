package cpu

import (
	"math/bits"

	"aiter_go/quant"
)

// multiplySplit adds the product of a part and X to w.sums.
func (w *worker) multiplySplit(t *tile, part *panelPart) {
	held, others := w.sortRows(t, part.first)
	if t.split.inDigits {
		for _, run := range held {
			for m := range run.count {
				w.multiplyDigits(t, part, run.first+m)
			}
		}
	} else if len(held) > 0 {
		w.multiplyInt16(t, part, held)
	}
	if len(others) > 0 {
		w.multiplyFloats(t, part, others)
	}
}

// multiplyDigits does so for row m.
func (w *worker) multiplyDigits(t *tile, part *panelPart, m int) {
	s, format, words, lanes := &t.split, w.forFormat(t.weights.Format), view[uint32](w.tile[:]), w.lanes()
	index, blockBits := m*s.segments+part.first/segment, bits.TrailingZeros(uint(s.block))
	own, strays, row := &s.parts[index], s.strays[index*s.room:], s.data[maxDigits*m*s.stride:]
	for side := range part.sides {
		c, sums := &part.codes[side], w.sums[m*t.sumStride+part.column+side*lanes:]
		for step, k := 0, 0; k < part.count; step, k = step+1, k+s.step {
			x, scales := row[(part.first+k)>>blockBits*(s.block+intBlockTrailer):], w.scales[k>>blockBits*w.panel+side*lanes:]
			format.digitDirect(sums, words, x, s.stride, int(own.digits), scales, c.data[k/pieceDepth*c.pieceStride:],
				c.rowStride, c.pieceStride, quant.CeilDiv(min(s.step, part.count-k), pieceDepth), part.ahead[side]+uintptr(k/2*lanes))
			first, end := own.starts[step], own.starts[step+1]
			w.addCodeStrays(sums, words, scales, view[byte](strays[first:end]), int(end-first))
		}
	}
}

func (w *worker) multiplyInt16(t *tile, part *panelPart, runs []rowRun) {
	format, tile, step := w.forFormat(t.weights.Format), view[byte](w.tile[:]), t.split.step
	for k := 0; k < part.count; k += step {
		piece, pieces := k/pieceDepth, quant.CeilDiv(min(step, part.count-k), pieceDepth)
		for side, c := range part.codes[:part.sides] {
			w.decodeInt16(tile[4*side*w.lanes():],
				c.data[piece*c.pieceStride:], c.rowStride, c.pieceStride, pieces, address(tile, 0))
		}
		w.addInt16(t, runs, format, part.column, part.first+k, pieces*pieceDepth,
			tile, w.scales[k/format.block*w.panel:], w.panel, part.ahead[0]+uintptr(k/2*w.panel))
	}
}

// multiplyInt16Run is multiplyRun for int16Blocks.
func (w *worker) multiplyInt16Run(t *tile, r *awqRun, ahead int) {
	tile, powers := view[byte](w.tile[:]), w.others[:]
	for column := 0; column < r.chunks*4*w.panel; column += 4 * w.panel {
		w.awq.decodeInt16(tile, 4*panelFloats, powers,
			r.codes[column/2:], r.stride, r.zeros[column/2:], ahead, w.scales[r.column+column:], r.depth)
		for p := range 4 {
			w.addInt16(t, []rowRun{{0, t.rows}}, &w.nv, r.column+column+p*w.panel, r.k, r.depth,
				tile[4*p*panelFloats:], powers[p*w.panel:], 0, address(tile, 0))
		}
	}
}

// addInt16 adds the product of a decoded panel and the step of X from element k on, to w.sums from a column on.
func (w *worker) addInt16(t *tile, runs []rowRun, format *blockKernels, column, k, depth int,
	panel []byte, scales []float32, scaleStride int, ahead uintptr) {
	s := &t.split
	for _, run := range runs {
		format.int16Tiled(w.sums[run.first*t.sumStride+column:], t.sumStride, s.data[(t.m+run.first)*s.stride+s.offset(k):],
			s.stride, run.count, panel, scales, scaleStride, depth/s.block, ahead)
	}
	for m, band := 0, t.m/s.band; m < t.rows; m, band = m+s.band, band+1 {
		strays, count := s.straysAt(band, k)
		w.addInt16Strays(w.sums[m*t.sumStride+column:], t.sumStride, panel, scales, strays, count)
	}
}
