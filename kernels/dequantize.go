package kernels

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// Dequantize decodes MXFP4, or NVFP4 if the scales are E4M3. A global scale implies the flag NVFP4.
func Dequantize(host backend.Host, q, scale, global *Tensor, flags Flags, out *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	q, scale, global = c.input("q", q), c.input("scale", scale), c.input("global_scale", global)
	source, dtypes := fp4(q, flags), anyScales
	if global.needGlobal(); flags&NVFP4 != 0 || global.present() {
		dtypes = nvScales
	}
	source.scaledBy(scale, dtypes, flags&WScaleShuffled != 0)
	return c.dequantize(&source, global, out, source.rows, source.k)
}

// DecodeE2M1 decodes codes at scale 1.
func DecodeE2M1(host backend.Host, x, out *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	source := fp4(c.input("x", x), 0)
	return c.dequantize(&source, &absent, out, source.rows, source.k)
}

// DecodeE8M0 decodes scales of any shape.
func DecodeE8M0(host backend.Host, scale, out *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	scale = c.input("scale_e8m0_biased", scale)
	if scale.needType(mxScales); len(scale.Shape) > 0 {
		scale.needRows(mxScales)
	}
	source := operand{format: quant.MXFP4, rows: scale.rows(), k: scale.cols(), scales: scale}
	source.data, source.zeros = &absent, &absent
	return c.dequantize(&source, &absent, out, source.rows, source.k)
}

// DequantizeAWQ decodes AWQ's layout to [K, N], in the type of its scales.
func DequantizeAWQ(host backend.Host, qweight, scales, qzeros, out *Tensor) (err error) {
	c := begin(host)
	defer c.end(&err)
	source := awq(c.input("qweight", qweight), c.input("scales", scales), c.input("qzeros", qzeros))
	return c.dequantize(&source, &absent, out, source.k, source.rows)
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
