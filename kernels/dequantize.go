package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// DequantizeArgs are those of Dequantize.
type DequantizeArgs struct {
	Q, Scale, GlobalScale Tensor
	Flags                 Flags
	Out                   Tensor
}

// Dequantize decodes MXFP4, or NVFP4 if the scales are E4M3. A global scale implies the flag NVFP4.
func Dequantize(host backend.Host, a *DequantizeArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	q, scale, global := c.input("q", &a.Q), c.input("scale", &a.Scale), c.input("global_scale", &a.GlobalScale)
	source, dtypes := fp4(q, a.Flags), anyScales
	if global.needGlobal(); a.Flags&NVFP4 != 0 || global.present() {
		dtypes = nvScales
	}
	source.scaledBy(scale, dtypes, a.Flags&WScaleShuffled != 0)
	return c.dequantize(&source, global, &a.Out, source.rows, source.k)
}

// UnaryArgs are those of an operator with one input and one result.
type UnaryArgs struct{ X, Out Tensor }

// DecodeE2M1 decodes codes at scale 1.
func DecodeE2M1(host backend.Host, a *UnaryArgs) (err error) {
	c := begin(host)
	defer c.end(&err)
	source := fp4(c.input("x", &a.X), 0)
	return c.dequantize(&source, &absent, &a.Out, source.rows, source.k)
}

// DecodeE8M0Args are those of DecodeE8M0.
type DecodeE8M0Args struct{ ScaleE8M0Biased, Out Tensor }

// DecodeE8M0 decodes scales of any shape.
func DecodeE8M0(host backend.Host, a *DecodeE8M0Args) (err error) {
	c := begin(host)
	defer c.end(&err)
	scale := c.input("scale_e8m0_biased", &a.ScaleE8M0Biased)
	if scale.needType(mxScales); len(scale.Shape) > 0 {
		scale.needRows(mxScales)
	}
	source := operand{format: quant.MXFP4, rows: scale.rows(), k: scale.cols(), scales: scale}
	source.data, source.zeros = &absent, &absent
	return c.dequantize(&source, &absent, &a.Out, source.rows, source.k)
}

func (c *call) dequantize(source *operand, global, out *Tensor, rows, cols int) error {
	out = c.result("result", out)
	out.needResult(floats, rows, cols)
	if !c.ready() || out.empty() {
		return nil
	}
	job := quant.Dequantize{Global: c.view(global), Out: c.view(out)}
	c.operand(source, &job.Source)
	return c.backend.Dequantize(c.host, &job)
}
