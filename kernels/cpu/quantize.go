package cpu

import (
	"math"
	"sync/atomic"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Quantize turns floats into MXFP4.
func (Backend) Quantize(host backend.Host, job *quant.Quantize) error {
	clearPadding(job)
	return newCall(host).eachSegment(job.X.Rows, job.X.Cols, segmentNanos, func(w *worker, row, first, count int) {
		w.load(w.values[:], &job.X, row, first, count)
		w.storeMX(job, row, first, count, address(job.X.From(row, first), 2*segment*job.X.DType.Bytes()))
	})
}

func clearPadding(job *quant.Quantize) {
	if job.Scales.Rows*job.Scales.Cols > job.Codes.Rows*quant.CeilDiv(job.Codes.Cols, quant.PieceBytes) {
		clear(job.Scales.Data)
	}
}

// storeMX quantizes w.values into a segment of the job's outputs.
func (w *worker) storeMX(job *quant.Quantize, row, first, count int, ahead uintptr) {
	codes, block := job.Codes.From(row, first/2)[:count/2], first/quant.MXBlock
	if !job.Scales.Present() {
		w.encodeValues(&w.mx, codes, allOnes, ahead)
		return
	}
	scales, dst := w.quantizeMX(codes, job.Rounding, ahead), job.Scales.Data[job.ScaleIndex(row, block):]
	if !job.ScalesShuffled {
		copy(dst, scales)
		return
	}
	for i, scale := range scales {
		dst[shuffledOffsets[i]] = scale
	}
}

// shuffledOffsets says how far the shuffled scales of a segment lie from its first one.
var shuffledOffsets = tabulate(segmentBlocks, func(block byte) int {
	return quant.ShuffledScaleIndex(0, int(block), segmentBlocks)
})

// quantizeMX fills codes from w.values, and returns their scales.
func (w *worker) quantizeMX(codes []byte, rounding quant.Rounding, ahead uintptr) []byte {
	scales := w.scaleBytes[:quant.CeilDiv(len(codes), quant.PieceBytes)]
	w.mx.maxima(w.largest[:], w.values[:], len(scales))
	for i, largest := range w.largest[:len(scales)] {
		scale := rounding.Scale(largest)
		scales[i], w.factors[i] = scale, e8m0Values[2*quant.E8M0One-scale]
		if scale == quant.E8M0NaN {
			clear(w.values[i*quant.MXBlock:][:quant.MXBlock])
			w.factors[i] = 1
		}
	}
	w.encodeValues(&w.mx, codes, w.factors[:], ahead)
	return scales
}

// encodeValues fills codes, which may end within a piece, from w.values.
func (w *worker) encodeValues(format *blockKernels, codes []byte, factors []float32, ahead uintptr) {
	pieces := quant.CeilDiv(len(codes), quant.PieceBytes)
	if len(codes)%quant.PieceBytes == 0 {
		format.encode(codes, w.values[:], factors, pieces, ahead)
	} else {
		format.encode(w.codeBytes[:], w.values[:], factors, pieces, ahead)
		copy(codes, w.codeBytes[:])
	}
}

// QuantizeNVFP4 turns floats into NVFP4.
func (Backend) QuantizeNVFP4(host backend.Host, job *quant.QuantizeNVFP4) error {
	c := newCall(host)
	if job.FindGlobal {
		largest, err := c.largestFinite(&job.X)
		if err != nil {
			return err
		}
		job.Global.SetFloat(0, 0, float64(quant.GlobalScale(largest)))
	}
	return c.eachSegment(job.X.Rows, job.X.Cols, 3*segmentNanos, func(w *worker, row, first, count int) {
		values, global := w.load(w.values[:], &job.X, row, first, count), job.Global.Float(0, 0)
		codes, scales := job.Codes.From(row, first/2)[:count/2], job.Scales.From(row, first/quant.NVBlock)
		steps := w.factors[:count/quant.NVBlock]
		w.nv.maxima(w.largest[:], values, len(steps))
		for i := range steps {
			scales[i] = quant.NVScale(math.Float32frombits(w.largest[i]), global)
			steps[i] = e4m3Values[scales[i]] * global
		}
		w.encodeValues(&w.nv, codes, w.factors[:], address(job.X.From(row, first), segment*job.X.DType.Bytes()))
		for i, step := range steps {
			if !(step > 0 && finite(step)) {
				quant.QuantizeNVBlock(codes[i*quant.NVBlock/2:], &view[[quant.NVBlock]float32](values)[i], global)
			}
		}
	})
}

func (c *call) largestFinite(x *quant.Matrix) (float32, error) {
	var overall atomic.Uint32
	err := c.eachSegment(x.Rows, x.Cols, segmentNanos/2, func(w *worker, row, first, count int) {
		values := w.load(w.values[:], x, row, first, count)
		most := w.largestBits(values)
		if most >= infinityBits {
			for i, v := range values {
				if !finite(v) {
					values[i] = 0
				}
			}
			most = w.largestBits(values)
		}
		for known := overall.Load(); most > known && !overall.CompareAndSwap(known, most); {
			known = overall.Load()
		}
	})
	return math.Float32frombits(overall.Load()), err
}

// largestBits returns the bits of the largest magnitude in up to a segment of values, and what follows them in their
// last piece.
func (w *worker) largestBits(values []float32) (most uint32) {
	for first := 0; first < len(values); first += segment {
		blocks := quant.CeilDiv(min(segment, len(values)-first), quant.MXBlock)
		w.mx.maxima(w.largest[:], values[first:first+blocks*quant.MXBlock], blocks)
		for _, bits := range w.largest[:blocks] {
			most = max(most, bits)
		}
	}
	return most
}
