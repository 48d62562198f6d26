package quant

import "math"

// Norm is one input of NormQuantize: (X + Residual) * rsqrt(mean of squares + Epsilon) * Weight, in float32.
type Norm struct {
	X, Residual Matrix // [rows, K]; Residual is optional
	Weight      Matrix // [1, K]
	Epsilon     float32
	Out, Sum    Matrix // optional, contiguous [rows, K]: the result, and X + Residual
}

// row writes one row of the optional outputs and returns its unrounded values.
func (n *Norm) row(row int) []float32 {
	values := make([]float32, n.X.Cols)
	var squares float64
	for k := range values {
		values[k] = n.X.Float(row, k)
		if n.Residual.Present() {
			values[k] += n.Residual.Float(row, k)
		}
		if n.Sum.Present() {
			n.Sum.SetFloat(row, k, float64(values[k]))
		}
		squares += float64(values[k]) * float64(values[k])
	}
	factor := float32(1 / math.Sqrt(squares/float64(len(values))+float64(n.Epsilon)))
	for k := range values {
		values[k] = values[k] * factor * n.Weight.Float(0, k)
		if n.Out.Present() {
			n.Out.SetFloat(row, k, float64(values[k]))
		}
	}
	return values
}

// NormQuantize quantizes the RMS norm of First, and normalises Second if its X is present. Quantize.X is unused.
type NormQuantize struct {
	Quantize
	First, Second Norm
}

// Row is the reference for one row.
func (q *NormQuantize) Row(row int) {
	values := q.First.row(row)
	q.Store(row, func(k int) float32 { return values[k] })
	if q.Second.X.Present() {
		q.Second.row(row)
	}
}

// GatedQuantize quantizes Activation(X[:, :K]) * X[:, K:], where Quantize.X is [rows, 2K].
type GatedQuantize struct {
	Quantize
	Activation Activation // SiLU, GELU or GELUTanh
}

// Row is the reference for one row.
func (q *GatedQuantize) Row(row int) {
	q.Store(row, func(k int) float32 {
		return q.Activation.Apply(q.X.Float(row, k)) * q.X.Float(row, q.X.Cols/2+k)
	})
}
