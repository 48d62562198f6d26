package cuda

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type dequantizeVariant struct {
	format                  quant.Format
	codeLayout, scaleLayout layout
	words                   bool
	outAccess               access
}

type dequantizeAWQVariant struct {
	scaleAccess access
	depth       int
}

var (
	dequantizeKernel    = &family[dequantizeVariant]{name: "dequantize"}
	dequantizeAWQKernel = &family[dequantizeAWQVariant]{name: "dequantize_awq"}
)

// Dequantize implements backend.Backend.
func (Backend) Dequantize(host backend.Host, job *quant.Dequantize) error {
	source := &job.Source
	if source.Format == quant.AWQ {
		variant := dequantizeAWQVariant{floatAccess(&source.Scales), min(source.Group&-source.Group, 4)}
		params := struct {
			source operand
			out    uintptr
		}{operandOf(source), address(job.Out.Data)}
		words := source.K * source.Rows / quant.AWQColumns
		return run(host, dequantizeAWQKernel, variant, threadEach(words/variant.depth), &params)
	}
	variant := dequantizeVariant{
		source.Format, codeLayout(source), scaleLayout(source), hasWords(source), floatAccess(&job.Out),
	}
	params := struct {
		source operand
		out    matrix
		global uintptr
	}{operandOf(source), matrixOf(&job.Out), address(job.Global.Data)}
	return run(host, dequantizeKernel, variant, looping(job.Out.Rows*quant.CeilDiv(job.Out.Cols, 8)), &params)
}
