package cpu

import (
	"math"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// QuantizeAWQ rounds weights to nearest into AWQ's layout.
// That is a transposition, so the codes are made in blocks that read long runs and write whole cache lines.
func (Backend) QuantizeAWQ(host backend.Host, job *quant.QuantizeAWQ) error {
	const blockWords, blockDepth = 16, 512
	c := newCall(host)
	err := c.each(job.Zeros.Cols, quant.AWQColumns*job.W.Cols, func(w *worker, col int) { w.findGrids(job, col) })
	if err != nil {
		return err
	}
	across, down := quant.CeilDiv(job.Codes.Cols, blockWords), quant.CeilDiv(job.Codes.Rows, blockDepth)
	nanos := quant.AWQColumns * min(blockWords, job.Codes.Cols) * min(blockDepth, job.Codes.Rows)
	return c.each(across*down, nanos, func(w *worker, index int) {
		col, first := index/down*blockWords, index%down*blockDepth
		cols, depth := min(blockWords, job.Codes.Cols-col), min(blockDepth, job.Codes.Rows-first)
		words := view[[blockDepth + vectorFloats]uint32](w.sums[:])[:cols]
		clear(words)
		for i := range cols * quant.AWQColumns {
			w.addNibbles(words[i/quant.AWQColumns][:depth], job, col*quant.AWQColumns+i, first)
		}
		for k := range depth {
			line := view[uint32](job.Codes.From(first+k, col))
			for i := range words {
				line[i] = words[i][k]
			}
		}
	})
}

// findGrids writes one column of zero points, and its scales.
func (w *worker) findGrids(job *quant.QuantizeAWQ, col int) {
	for group := range job.Zeros.Rows {
		var zeros uint32
		for row := col * quant.AWQColumns; row < (col+1)*quant.AWQColumns; row++ {
			step, zero := job.Grid(w.extremes(&job.W, row, group*job.Group, (group+1)*job.Group))
			job.Scales.SetFloat(group, row, float64(step))
			zeros |= uint32(zero) << quant.AWQShift(row)
		}
		job.Zeros.SetWord(group, col, zeros)
	}
}

// extremes returns the span of zero and part of a row. A NaN there becomes one of its ends.
func (w *worker) extremes(m *quant.Matrix, row, start, end int) (low, high float32) {
	lowBits, highBits := uint32(signBit), int32(0)
	for first := start; first < end && w.proceed(2*min(segment, end-first)); first += segment {
		for _, bits := range view[uint32](w.load(w.values[:], m, row, first, min(segment, end-first))) {
			lowBits, highBits = max(lowBits, bits), max(highBits, int32(bits))
		}
	}
	return math.Float32frombits(lowBits), math.Float32frombits(uint32(highBits))
}

// addNibbles puts the codes of one row of W, from element first on, into words.
func (w *worker) addNibbles(words []uint32, job *quant.QuantizeAWQ, row, first int) {
	const rounder = 3 << 22 // adding it rounds to an integer, which the low bits then hold
	values, shift := w.load(w.values[:], &job.W, row, first, len(words)), quant.AWQShift(row)&31
	for group := first / job.Group; group*job.Group < first+len(words); group++ {
		step, zero := job.Scales.Float(group, row), job.Zeros.Word(group, row/quant.AWQColumns)>>shift&15
		if !finite(step) {
			continue
		}
		offset := int32(zero - math.Float32bits(rounder))
		for k := max(group*job.Group-first, 0); k < min((group+1)*job.Group-first, len(words)); k++ {
			code := int32(math.Float32bits(values[k]/step+rounder)) + offset
			words[k] |= uint32(min(max(code, 0), 15)) << shift
		}
	}
}
