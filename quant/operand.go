package quant

// Format says how an Operand stores its values.
type Format int

// The formats, with the shapes of Data and Scales.
const (
	Dense Format = iota // BF16, F16 or F32 [Rows, K]
	MXFP4               // U8 [Rows, K/2]; E8M0 [Rows, ceil(K/32)]
	NVFP4               // U8 [Rows, K/2]; E4M3 [Rows, K/16]
	AWQ                 // I32 [K, Rows/8]; BF16 or F16 [K/Group, Rows]; Zeros I32 [K/Group, Rows/8]
)

func (f Format) String() string { return [...]string{"dense", "mxfp4", "nvfp4", "awq"}[f] }

// Operand is a [Rows, K] matrix of numbers in any format.
type Operand struct {
	Format  Format
	Rows, K int

	Data, Scales, Zeros Matrix
	// Group is the number of consecutive k that share an AWQ scale and zero point.
	Group int
	// Shuffled Data (FP4 only) and Scales (MXFP4 only) may have any shape: see Matrix.FlatByte.
	Shuffled, ScalesShuffled bool
}

// Blocks is the number of scales in a row.
func (o *Operand) Blocks() int {
	switch o.Format {
	case NVFP4:
		return o.K / NVBlock
	case AWQ:
		return o.K / o.Group
	default:
		return CeilDiv(o.K, MXBlock)
	}
}

// CodePair returns byte col of an FP4 row: element 2*col in the low nibble, and the next in the high one.
func (o *Operand) CodePair(row, col int) byte {
	if o.Shuffled {
		return o.Data.FlatByte(ShuffledWeightIndex(row, col, o.K/2))
	}
	return o.Data.Byte(row, col)
}

// ScaleByte returns the scale of a block of an FP4 row.
func (o *Operand) ScaleByte(row, block int) byte {
	if o.ScalesShuffled {
		return o.Scales.FlatByte(ShuffledScaleIndex(row, block, o.Blocks()))
	}
	return o.Scales.Byte(row, block)
}

// Value decodes one element. It is exact, except that AWQ is defined as rounded to the type of its scales.
func (o *Operand) Value(row, k int) float64 {
	switch o.Format {
	case MXFP4:
		return o.unscaled(row, k) * float64(DecodeE8M0(o.ScaleByte(row, k/MXBlock)))
	case NVFP4:
		return o.unscaled(row, k) * float64(DecodeE4M3(o.ScaleByte(row, k/NVBlock)))
	case AWQ:
		code := o.Data.Word(k, row/AWQColumns) >> AWQShift(row) & 15
		zero := o.Zeros.Word(k/o.Group, row/AWQColumns) >> AWQShift(row) & 15
		return float64(o.Scales.DType.Round((float64(code) - float64(zero)) * float64(o.Scales.Float(k/o.Group, row))))
	default:
		return float64(o.Data.Float(row, k))
	}
}

func (o *Operand) unscaled(row, k int) float64 {
	return float64(DecodeE2M1(o.CodePair(row, k/2) >> (k % 2 * 4)))
}

// globalScale returns the value of an optional F32 [1, 1] matrix.
func globalScale(m *Matrix) float32 {
	if m.Present() {
		return m.Float(0, 0)
	}
	return 1
}

// Dequantize turns an Operand back into numbers.
type Dequantize struct {
	// Source is in any format but Dense. MXFP4 may lack its Scales, which then are 1, or its Data: see ScalesOnly.
	Source Operand
	Global Matrix // optional F32 [1, 1] that multiplies NVFP4 values in float32
	Out    Matrix // contiguous [Rows, K]; for AWQ [K, Rows]
}

// ScalesOnly reports whether the call decodes E8M0 scales [Rows, K] alone.
func (d *Dequantize) ScalesOnly() bool { return !d.Source.Data.Present() }

// Row is the reference for one row of Out.
func (d *Dequantize) Row(row int) {
	source, global := &d.Source, globalScale(&d.Global)
	for col := range d.Out.Cols {
		switch {
		case source.Format == AWQ:
			d.Out.SetFloat(row, col, source.Value(col, row))
		case d.ScalesOnly():
			d.Out.SetFloat(row, col, float64(DecodeE8M0(source.Scales.Byte(row, col))))
		case !source.Scales.Present():
			d.Out.SetFloat(row, col, source.unscaled(row, col))
		default:
			d.Out.SetFloat(row, col, float64(float32(source.Value(row, col))*global))
		}
	}
}
