package cpu

import (
	"math"
	"sync"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// NormQuantize quantizes an RMS norm.
func (Backend) NormQuantize(host backend.Host, job *quant.NormQuantize) error {
	clearPadding(&job.Quantize)
	return newCall(host).each(job.Codes.Rows, 100+job.First.X.Cols+job.Second.X.Cols, func(w *worker, row int) {
		w.normalise(&job.First, row, func(first, count int) {
			w.storeMX(&job.Quantize, row, first, count, address(job.First.X.From(row, first), 2*job.First.X.RowStride))
		})
		if job.Second.X.Present() {
			w.normalise(&job.Second, row, func(int, int) {})
		}
	})
}

// normalise writes a row of the norm's outputs, and calls use with each segment of the result in w.values.
func (w *worker) normalise(norm *quant.Norm, row int, use func(first, count int)) {
	eachInput := func(do func(first, count, padded int)) {
		for first := 0; first < norm.X.Cols && w.proceed(segmentNanos); first += segment {
			count := min(segment, norm.X.Cols-first)
			padded := quant.RoundUp(count, vectorFloats)
			w.load(w.values[:], &norm.X, row, first, count)
			if norm.Residual.Present() {
				w.load(w.others[:], &norm.Residual, row, first, count)
				w.combine(w.values[:], w.others[:], 1, 1, 1, padded)
			}
			do(first, count, padded)
		}
	}
	sums := view[float64](w.factors[:])[:vectorFloats]
	clear(sums)
	eachInput(func(first, count, padded int) {
		if norm.Sum.Present() {
			w.store(&norm.Sum, row, first, w.values[:count])
		}
		w.addSquares(sums, w.values[:], padded)
	})
	var squares float64
	for _, sum := range sums {
		squares += sum
	}
	factor := float32(1 / math.Sqrt(squares/float64(norm.X.Cols)+float64(norm.Epsilon)))
	eachInput(func(first, count, padded int) {
		w.load(w.others[:], &norm.Weight, 0, first, count)
		w.weigh(w.values[:], w.others[:], factor, padded)
		clear(w.values[count:padded]) // an infinite factor made NaN of the zeros there
		if norm.Out.Present() {
			w.store(&norm.Out, row, first, w.values[:count])
		}
		use(first, count)
	})
}

// GatedQuantize quantizes a gated activation.
func (Backend) GatedQuantize(host backend.Host, job *quant.GatedQuantize) error {
	clearPadding(&job.Quantize)
	x, cols := &job.X, job.X.Cols/2
	return newCall(host).eachSegment(x.Rows, cols, 4*segmentNanos, func(w *worker, row, first, count int) {
		values := w.load(w.values[:], x, row, cols+first, count)
		if x.DType == quant.F32 {
			for i, gate := range w.load(w.others[:], x, row, first, count) {
				values[i] *= job.Activation.Apply(gate)
			}
		} else {
			table, gates := activationTables[job.Activation][x.DType](), view[uint16](x.From(row, first))
			for i := range values {
				values[i] *= table[gates[i*x.ColStride]]
			}
		}
		w.storeMX(&job.Quantize, row, first, count, address(x.From(row, first), 2*segment))
	})
}

// activationTables hold an activation of every 16-bit float: looking up is much faster than math.Exp.
var activationTables = func() (tables [quant.GELUTanh + 1][quant.F16 + 1]func() *[1 << 16]float32) {
	decoders := map[quant.DType]func(uint16) float32{quant.BF16: quant.DecodeBF16, quant.F16: quant.DecodeF16}
	for activation := range tables {
		for dtype, decode := range decoders {
			tables[activation][dtype] = sync.OnceValue(func() *[1 << 16]float32 {
				table := new([1 << 16]float32)
				for bits := range table {
					table[bits] = quant.Activation(activation).Apply(decode(uint16(bits)))
				}
				return table
			})
		}
	}
	return tables
}()
