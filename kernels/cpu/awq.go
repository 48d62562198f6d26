package cpu

import "aiter_go/quant"

// awqDepth is the number of k that are decoded at once. With tileColumns, that fills the L1 cache.
const awqDepth = 64

// An awqStrip reads up to a segment of neighbouring columns of AWQ weights. It keeps the zero points of the group at
// hand in w.values, and its scales in w.others.
type awqStrip struct {
	*worker
	*halfKernels
	source                 *quant.Operand
	first, columns, panels int
	group                  int
}

func (w *worker) awqStrip(source *quant.Operand, first, columns int) awqStrip {
	return awqStrip{w, w.forHalf(source.Scales.DType), source, first, columns, quant.CeilDiv(columns, w.panel), -1}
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
		for i := range s.columns / quant.AWQColumns {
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
			s.awqDecode(s.values[:], 0, s.panel, zeros, 0, allZeros[:], allOnes, 1, s.panels)
			s.load(s.others[:], &s.source.Scales, group, s.first, s.columns)
		}
		depth := min(end-k, (s.group+1)*s.source.Group-k, stagedRows)
		words, stride := s.words(&s.source.Data, k, depth)
		do(k, depth, words, stride)
		k += depth
	}
}

// decode writes the weights of rows start to end.
func (s *awqStrip) decode(dst []float32, rowStride, panelStride, start, end int) {
	s.eachRun(start, end, func(k, depth int, words []byte, stride int) {
		s.awqDecode(dst[(k-start)*rowStride:], rowStride, panelStride, words, stride, s.values[:], s.others[:], depth, s.panels)
	})
}

// multiplyAWQ adds the tile's products to w.sums.
func (w *worker) multiplyAWQ(t *tile) {
	strip, panelStride := w.awqStrip(&t.W, t.n, t.columns), (awqDepth+1)*w.panel
	for start := 0; start < t.W.K && w.proceed(t.nanos(w.instructionSet, awqDepth)); start += awqDepth {
		end := min(start+awqDepth, t.W.K)
		if t.method == awqDirect {
			strip.eachRun(start, end, func(k, depth int, words []byte, stride int) {
				for m := range t.rows {
					x := view[float32](t.x.row(m))[k:]
					strip.awqProduct(w.sums[m*t.sumStride:], x, words, stride, w.values[:], w.others[:], depth, strip.panels)
				}
			})
			continue
		}
		strip.decode(w.tile[:], w.panel, panelStride, start, end)
		for p := range strip.panels {
			w.tileProduct(w.sums[p*w.panel:], t.sumStride, t.x.data[4*start:], t.x.stride, t.rows, w.tile[p*panelStride:], end-start)
		}
	}
}
