package cpu

import (
	"math"

	"aiter_go/quant"
)

// awqDepth is the number of k that are decoded at once. With tileColumns, that fills the L1 cache.
const awqDepth = 64

// An awqStrip reads up to a segment of neighbouring columns of AWQ weights. It keeps the zero points of the group at
// hand in w.values, and its scales in w.others.
type awqStrip struct {
	*worker
	source                 *quant.Operand
	first, columns, panels int
	group                  int
}

func (w *worker) awqStrip(source *quant.Operand, first, columns int) awqStrip {
	return awqStrip{w, source, first, columns, quant.CeilDiv(columns, w.panel), -1}
}

// words returns the strip's part of some rows of an I32 matrix, in whole panels, and the distance between the rows.
// A copy holds at most stagedRows.
func (s *awqStrip) words(m *quant.Matrix, row, rows int) (words []byte, stride int) {
	if m.RowsAreContiguous() && s.columns%s.panel == 0 {
		return m.From(row, s.first/quant.AWQColumns), 4 * m.RowStride
	}
	stride = s.panels * s.panel / 2
	for r := range rows {
		staged := view[uint32](s.staged[r*stride:])
		for i := range quant.CeilDiv(s.columns, quant.AWQColumns) {
			staged[i] = m.Word(row+r, s.first/quant.AWQColumns+i)
		}
	}
	return s.staged[:], stride
}

const stagedRows = len(buffers{}.staged) / (segment / 2)

// eachRun calls do for runs of rows from k to end that lie in one group.
func (s *awqStrip) eachRun(k, end int, do func(k, depth int, words []byte, stride int)) {
	for k < end {
		if group := k / s.source.Group; group != s.group {
			s.group = group
			zeros, _ := s.words(&s.source.Zeros, group, 1)
			s.awqExpand(s.values[:], 0, s.panel, zeros, 0, allZeros[:], allOnes, 0, 1, s.panels)
			s.load(s.others[:], &s.source.Scales, group, s.first, s.columns)
		}
		depth := min(end-k, (s.group+1)*s.source.Group-k, stagedRows)
		words, stride := s.words(&s.source.Data, k, depth)
		do(k, depth, words, stride)
		k += depth
	}
}

// multiplyAWQ adds the tile's products to w.sums.
func (w *worker) multiplyAWQ(t *tile) {
	strip, panelStride := w.awqStrip(t.weights, t.n, t.columns), (awqDepth+1)*w.panel
	zeros, scales, rounder := w.values[:], w.others[:], float32(1<<16)
	if t.weights.RoundedTo() == quant.F16 {
		rounder = 1 << 13
	}
	for start := 0; start < t.weights.K && w.proceed(t.nanos(awqDepth)); start += awqDepth {
		end := min(start+awqDepth, t.weights.K)
		strip.eachRun(start, end, func(k, depth int, words []byte, stride int) {
			if k%t.weights.Group == 0 && t.weights.RoundedTo() == quant.F16 {
				w.spoilHugeScales(scales[:t.columns])
			}
			if t.method == awqDirect {
				x := view[float32](t.x.data)[k:]
				w.awqProduct(w.sums[:], x, words, stride, zeros, scales, rounder, depth, strip.panels)
			} else {
				dst := w.tile[(k-start)*w.panel:]
				w.awqDecode(dst, w.panel, panelStride, words, stride, zeros, scales, rounder, depth, strip.panels)
			}
		})
		for p := 0; p < strip.panels && t.method == awqTiled; p++ {
			x, decoded := t.x.data[4*start:], w.tile[p*panelStride:]
			w.tileProduct(w.sums[p*w.panel:], t.sumStride, x, t.x.stride, t.rows, decoded, end-start)
		}
	}
}

// spoilHugeScales leaves to repair the columns whose weights might overflow float16, which the kernels cannot see.
func (w *worker) spoilHugeScales(scales []float32) {
	const huge = 4096
	if w.largestBits(scales) >= math.Float32bits(huge) {
		for n, scale := range scales {
			if max(scale, -scale) >= huge {
				scales[n] = math.Float32frombits(infinityBits)
			}
		}
	}
}
