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
	return newCall(host).each(job.Codes.Rows, 3*(job.First.X.Cols+job.Second.X.Cols), func(w *worker, row int) {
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
	eachInput := func(do func(first int, values []float32)) {
		for first := 0; first < norm.X.Cols && w.proceed(segment); first += segment {
			values := w.load(w.values[:], &norm.X, row, first, min(segment, norm.X.Cols-first))
			if norm.Residual.Present() {
				for i, residual := range w.load(w.others[:], &norm.Residual, row, first, len(values)) {
					values[i] += residual
				}
			}
			do(first, values)
		}
	}
	var squares float64
	eachInput(func(first int, values []float32) {
		if norm.Sum.Present() {
			w.store(&norm.Sum, row, first, values)
		}
		sum := squares
		for _, v := range values {
			sum += float64(v) * float64(v)
		}
		squares = sum
	})
	factor := float32(1 / math.Sqrt(squares/float64(norm.X.Cols)+float64(norm.Epsilon)))
	eachInput(func(first int, values []float32) {
		for i, weight := range w.load(w.others[:], &norm.Weight, 0, first, len(values)) {
			values[i] = values[i] * factor * weight
		}
		if norm.Out.Present() {
			w.store(&norm.Out, row, first, values)
		}
		use(first, len(values))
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

// activationTables hold an activation of every 16-bit float, which is ten times as fast as computing it.
var activationTables = func() (tables [quant.GELUTanh + 1][quant.F16 + 1]func() *[1 << 16]float32) {
	for activation := range tables {
		for dtype, decode := range map[quant.DType]func(uint16) float32{quant.BF16: quant.DecodeBF16, quant.F16: quant.DecodeF16} {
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
