package quant

import "fmt"

// Format says how an Operand stores its values. Code that serves several formats asks for their Traits.
type Format int

// The formats, with the shapes of Data and Scales.
const (
	Dense Format = iota // BF16, F16 or F32 [Rows, K]
	MXFP4               // U8 [Rows, K/2]; E8M0 [Rows, ceil(K/32)]
	NVFP4               // U8 [Rows, K/2]; E4M3 [Rows, K/16]
	AWQ                 // I32 [K, Rows/8]; BF16 or F16 [K/Group, Rows]; Zeros I32 [K/Group, Rows/8]
)

// ScaleType says how a format stores its scales.
type ScaleType int

// HalfScales are BF16 or F16. The activations have their type, or are BF16.
const (
	NoScales ScaleType = iota
	E8M0Scales
	E4M3Scales
	HalfScales
)

// Traits describe a format.
type Traits struct {
	Name string
	// CodeBits is the size of one element of Data, or 0 if its DType tells.
	CodeBits int
	// Block is the number of consecutive k that share a scale, or 0 if Operand.Group tells.
	Block  int
	Scales ScaleType
	// FP4 codes are E2M1, two to a byte along K. Only they can be shuffled.
	FP4 bool
	// Transposed Data, Scales and Zeros have K down their rows, and the operand's rows along their columns.
	Transposed bool
	// HasZeros says that each block has a zero point, and HasGlobal that the format's tensors come with an F32 factor.
	HasZeros, HasGlobal bool
	// ShufflesScales says that the format's scales have a shuffled layout.
	ShufflesScales bool

	value func(o *Operand, row, k int) float64
}

var formats = [...]Traits{
	Dense: {Name: "dense", value: func(o *Operand, row, k int) float64 { return float64(o.Data.Float(row, k)) }},
	MXFP4: {
		Name: "mxfp4", CodeBits: 4, Block: MXBlock, Scales: E8M0Scales, FP4: true, ShufflesScales: true,
		value: func(o *Operand, row, k int) float64 {
			return o.unscaled(row, k) * float64(DecodeE8M0(o.scaleByte(row, k/MXBlock, CeilDiv(o.K, MXBlock))))
		},
	},
	NVFP4: {
		Name: "nvfp4", CodeBits: 4, Block: NVBlock, Scales: E4M3Scales, FP4: true, HasGlobal: true,
		value: func(o *Operand, row, k int) float64 {
			return o.unscaled(row, k) * float64(DecodeE4M3(o.Scales.Byte(row, k/NVBlock)))
		},
	},
	AWQ: {
		Name: "awq", CodeBits: 4, Scales: HalfScales, Transposed: true, HasZeros: true,
		// The value is defined as rounded once.
		value: func(o *Operand, row, k int) float64 {
			code := o.Data.Word(k, row/AWQColumns) >> AWQShift(row) & 15
			zero := o.Zeros.Word(k/o.Group, row/AWQColumns) >> AWQShift(row) & 15
			return float64(o.RoundedTo().Round((float64(code) - float64(zero)) * float64(o.Scales.Float(k/o.Group, row))))
		},
	},
}

// Traits describes the format. It panics for a number that is no format, which so never passes for another.
func (f Format) Traits() *Traits { return &formats[f] }

// Known reports whether the number is a format.
func (f Format) Known() bool { return f >= 0 && int(f) < len(formats) }

func (f Format) String() string {
	if !f.Known() {
		return fmt.Sprintf("format %d", int(f))
	}
	return formats[f].Name
}

// RowBytes is the size of the codes of k packed elements.
func (t *Traits) RowBytes(k int) int { return k * t.CodeBits / 8 }
