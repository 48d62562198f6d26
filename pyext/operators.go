// Package pyext offers the operators of package kernels as plain functions, in the shape that gopy binds.
//
// A tensor is the address of a DLTensor, and 0 is an absent one. A host is the address of boundary.h's Host; with 0,
// or without its results, a function only checks its arguments. Results come last.
package pyext

import "aiter_go/kernels"

func ref(address uintptr) *kernels.Tensor {
	t := tensor(address)
	return &t
}

func packed(layout string, q, scale uintptr) *kernels.Packed {
	return &kernels.Packed{Codes: tensor(q), Scales: tensor(scale), Layout: layout}
}

// Quantize is kernels.Quantize.
func Quantize(host, x uintptr, rounding, scaleLayout string, q, scale uintptr) error {
	return kernels.Quantize(hostAt(host), ref(x), rounding, packed(scaleLayout, q, scale))
}

// RoundToE2M1 is kernels.RoundToE2M1.
func RoundToE2M1(host, x, q uintptr) error { return kernels.RoundToE2M1(hostAt(host), ref(x), ref(q)) }

// GatedQuantize is kernels.GatedQuantize.
func GatedQuantize(host, x uintptr, activation, scaleLayout string, q, scale uintptr) error {
	return kernels.GatedQuantize(hostAt(host), ref(x), activation, packed(scaleLayout, q, scale))
}

// NormQuantize is kernels.NormQuantize.
func NormQuantize(host, x1, weight1 uintptr, epsilon1 float64, x2, weight2 uintptr, epsilon2 float64,
	residual uintptr, scaleLayout string, q, scale, out1, out2, sum uintptr,
) error {
	first := kernels.Norm{X: tensor(x1), Weight: tensor(weight1), Epsilon: epsilon1, Out: tensor(out1)}
	second := kernels.Norm{X: tensor(x2), Weight: tensor(weight2), Epsilon: epsilon2, Out: tensor(out2)}
	return kernels.NormQuantize(hostAt(host), &first, &second, ref(residual), ref(sum), packed(scaleLayout, q, scale))
}

// QuantizeNVFP4 is kernels.QuantizeNVFP4.
func QuantizeNVFP4(host, x, given, q, scale, found uintptr) error {
	return kernels.QuantizeNVFP4(hostAt(host), ref(x), ref(given), ref(q), ref(scale), ref(found))
}

// QuantizeAWQ is kernels.QuantizeAWQ.
func QuantizeAWQ(host, weight uintptr, group int, qweight, scales, qzeros uintptr) error {
	return kernels.QuantizeAWQ(hostAt(host), ref(weight), group, ref(qweight), ref(scales), ref(qzeros))
}

// Dequantize is kernels.Dequantize.
func Dequantize(host, q, scale, global uintptr, flags int, out uintptr) error {
	return kernels.Dequantize(hostAt(host), ref(q), ref(scale), ref(global), kernels.Flags(flags), ref(out))
}

// DecodeE2M1 is kernels.DecodeE2M1.
func DecodeE2M1(host, q, out uintptr) error {
	return kernels.DecodeE2M1(hostAt(host), ref(q), ref(out))
}

// DecodeE8M0 is kernels.DecodeE8M0.
func DecodeE8M0(host, scale, out uintptr) error {
	return kernels.DecodeE8M0(hostAt(host), ref(scale), ref(out))
}

// DequantizeAWQ is kernels.DequantizeAWQ.
func DequantizeAWQ(host, qweight, scales, qzeros, out uintptr) error {
	return kernels.DequantizeAWQ(hostAt(host), ref(qweight), ref(scales), ref(qzeros), ref(out))
}

// ShuffleWeight is kernels.ShuffleWeight.
func ShuffleWeight(host, x uintptr, groupRows int, inverse bool, out uintptr) error {
	return kernels.ShuffleWeight(hostAt(host), ref(x), groupRows, inverse, ref(out))
}

// ShuffleScales is kernels.ShuffleScales.
func ShuffleScales(host uintptr, name string, scale, out uintptr) error {
	return kernels.ShuffleScales(hostAt(host), name, ref(scale), ref(out))
}

// UnshuffleScales is kernels.UnshuffleScales.
func UnshuffleScales(host, scale uintptr, rows, cols int, out uintptr) error {
	return kernels.UnshuffleScales(hostAt(host), ref(scale), rows, cols, ref(out))
}

// Gemm is kernels.Gemm.
func Gemm(host uintptr, names string, x, xScale, w, wScale, bias, global uintptr, flags int, alpha, beta float64,
	precision string, out uintptr,
) error {
	return kernels.Gemm(hostAt(host), &kernels.Product{
		Names: names, X: tensor(x), XScale: tensor(xScale), W: tensor(w), WScale: tensor(wScale),
		Flags: kernels.Flags(flags), Alpha: alpha, Beta: beta, Global: tensor(global), Bias: tensor(bias),
		Precision: precision, Out: tensor(out),
	})
}

// GemmAWQ is kernels.GemmAWQ.
func GemmAWQ(host, x, qweight, scales, qzeros, bias, out uintptr) error {
	return kernels.GemmAWQ(hostAt(host), ref(x), ref(qweight), ref(scales), ref(qzeros), ref(bias), ref(out))
}

// GemvNVFP4 is kernels.GemvNVFP4.
func GemvNVFP4(host, a, b, sfa, sfb, out uintptr) error {
	return kernels.GemvNVFP4(hostAt(host), ref(a), ref(b), ref(sfa), ref(sfb), ref(out))
}
