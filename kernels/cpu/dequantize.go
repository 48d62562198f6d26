package cpu

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Dequantize turns packed values back into numbers.
func (Backend) Dequantize(host backend.Host, job *quant.Dequantize) error {
	c, source, out := newCall(host), &job.Source, &job.Out
	if source.Format.Traits().Transposed {
		return c.dequantizeAWQ(job)
	}
	return c.eachSegment(out.Rows, out.Cols, segmentNanos, func(w *worker, row, first, count int) {
		if job.ScalesOnly() {
			for i := range count {
				w.values[i] = e8m0Values[source.Scales.Byte(row, first+i)]
			}
		} else {
			w.expandRow(source, globalScale(&job.Global), row, first, count)
		}
		w.store(out, row, first, w.values[:count])
	})
}

// expandRow decodes a segment of FP4 into w.values.
func (w *worker) expandRow(source *quant.Operand, global float32, row, first, count int) {
	format, scales := w.forFormat(source.Format), allOnes
	if source.Scales.Present() {
		bytes, values := w.scaleBytes[:quant.CeilDiv(count, format.block)], scaleValues(format.block)
		loadScales(bytes, source, row, first/format.block)
		scales = w.factors[:]
		for i, b := range bytes {
			scales[i] = values[b]
		}
	}
	codes, _, pieceStride := codesInPlace(source, row, first, count)
	if codes == nil {
		codes, pieceStride = w.codeBytes[:], quant.PieceBytes
		loadCodes(codes, source, row, first, count)
	}
	format.expand(w.values[:], codes, pieceStride, scales, global, quant.CeilDiv(count, pieceDepth))
}

func (c *call) dequantizeAWQ(job *quant.Dequantize) error {
	source, out := &job.Source, &job.Out
	if out.DType != source.Scales.DType { // below, storing is what rounds the weights
		return c.each(out.Rows, 20*out.Cols, func(_ *worker, row int) { job.Row(row) })
	}
	bands, strips := quant.CeilDiv(source.K, awqDepth), quant.CeilDiv(source.Rows, segment)
	nanos := awqDepth * segmentNanos * min(source.Rows, segment) / segment
	return c.each(bands*strips, nanos, func(w *worker, index int) {
		start, n := index/strips*awqDepth, index%strips*segment
		columns := min(segment, source.Rows-n)
		padded := quant.RoundUp(columns, vectorFloats)
		for k := start; k < min(start+awqDepth, source.K); k++ {
			if k == start || k%source.Group == 0 {
				zeros, _ := awqWords(w.staged[:], &source.Zeros, k/source.Group, 1, n, columns, vectorFloats)
				w.awq.expand(w.values[:], zeros, allZeros[:], allOnes, padded)
				w.load(w.others[:], &source.Scales, k/source.Group, n, columns)
			}
			words, _ := awqWords(w.staged[:], &source.Data, k, 1, n, columns, vectorFloats)
			w.awq.expand(w.tile[:], words, w.values[:], w.others[:], padded)
			w.store(out, k, n, w.tile[:columns])
		}
	})
}
