package quant

// Operand is a [Rows, K] matrix of numbers in any format.
type Operand struct {
	Format  Format
	Rows, K int

	Data, Scales, Zeros Matrix
	// Group is the number of consecutive k that share a scale, in a format that has no fixed Block.
	Group int
	// ValueType is the 16-bit type that values under HalfScales are rounded to. It may be left out: see RoundedTo.
	ValueType DType
	// Shuffled Data and Scales, where the Traits allow them, may have any shape: see Matrix.FlatByte.
	Shuffled, ScalesShuffled bool
}

// Block is the number of consecutive k that share a scale. Dense values count as the MXFP4 that they may become.
func (o *Operand) Block() int {
	switch traits := o.Format.Traits(); {
	case traits.Scales == NoScales:
		return MXBlock
	case traits.Block == 0:
		return o.Group
	default:
		return traits.Block
	}
}

// RoundedTo is the type of the values under HalfScales: in a product that of the activations, else that of the scales.
func (o *Operand) RoundedTo() DType {
	if o.ValueType == U8 {
		return o.Scales.DType
	}
	return o.ValueType
}

// Blocks is the number of scales in a row.
func (o *Operand) Blocks() int { return CeilDiv(o.K, o.Block()) }

// CodePair returns byte col of an FP4 row: element 2*col in the low nibble, and the next in the high one.
func (o *Operand) CodePair(row, col int) byte {
	if o.Shuffled {
		return o.Data.FlatByte(ShuffledWeightIndex(row, col, o.K/2))
	}
	return o.Data.Byte(row, col)
}

// ScaleByte returns the scale of a block of an FP4 row.
func (o *Operand) ScaleByte(row, block int) byte { return o.scaleByte(row, block, o.Blocks()) }

func (o *Operand) scaleByte(row, block, blocks int) byte {
	if o.ScalesShuffled {
		return o.Scales.FlatByte(ShuffledScaleIndex(row, block, blocks))
	}
	return o.Scales.Byte(row, block)
}

// Value decodes one element exactly.
func (o *Operand) Value(row, k int) float64 { return o.Format.Traits().value(o, row, k) }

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
	Out    Matrix // contiguous [Rows, K]; [K, Rows] for a Transposed format
}

// ScalesOnly reports whether the call decodes E8M0 scales [Rows, K] alone.
func (d *Dequantize) ScalesOnly() bool { return !d.Source.Data.Present() }

// Row is the reference for one row of Out.
func (d *Dequantize) Row(row int) {
	source, global := &d.Source, globalScale(&d.Global)
	for col := range d.Out.Cols {
		switch {
		case source.Format.Traits().Transposed:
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
