package quant

const (
	// PieceBytes is the unit that shuffle_weight moves: one MXFP4 block.
	PieceBytes = 16
	// WeightGroupRows is the number of rows that the GEMMs' shuffled weights interleave.
	WeightGroupRows = 16

	// ScaleTileRows and ScaleTileCols are the shape of the 256-byte tiles of shuffled scales.
	ScaleTileRows, ScaleTileCols = 32, 8
	// ScalePadRows is the multiple to which we pad the rows of shuffled scales. Reading needs only ScaleTileRows.
	ScalePadRows = 256

	// AWQColumns is the number of nibbles in a word of AWQ's qweight and qzeros.
	AWQColumns = 8
)

// CeilDiv returns n / d, rounded up.
func CeilDiv(n, d int) int { return (n + d - 1) / d }

// RoundUp returns the first multiple of d that is at least n.
func RoundUp(n, d int) int { return CeilDiv(n, d) * d }

// ShuffledWeightIndex returns where shuffle_weight puts byte col of a row.
func ShuffledWeightIndex(row, col, rowBytes int) int {
	return row/WeightGroupRows*WeightGroupRows*rowBytes +
		(col/PieceBytes*WeightGroupRows+row%WeightGroupRows)*PieceBytes + col%PieceBytes
}

// ShuffledScaleIndex returns where e8m0_shuffle puts element (row, col) of scales with cols columns.
func ShuffledScaleIndex(row, col, cols int) int {
	tile := row/ScaleTileRows*CeilDiv(cols, ScaleTileCols) + col/ScaleTileCols
	return tile*ScaleTileRows*ScaleTileCols + col%4*64 + row%16*4 + col%8/4*2 + row%32/16
}

// AWQShift returns the bit offset of a column's nibble in its word.
func AWQShift(col int) int { return col%2*16 + col%AWQColumns/2*4 }

// ShuffleScales is e8m0_shuffle or its inverse. The matrix that it writes is contiguous.
type ShuffleScales struct {
	Plain    Matrix // U8 [rows, cols]
	Shuffled Matrix // written: [RoundUp(rows, 256), RoundUp(cols, 8)]; read: any shape that is large enough
	Inverse  bool   // write Plain, not Shuffled
}

// Run is the reference. It writes zeros into the padding.
func (s *ShuffleScales) Run() {
	if !s.Inverse {
		clear(s.Shuffled.Data)
	}
	for row := range s.Plain.Rows {
		for col := range s.Plain.Cols {
			if index := ShuffledScaleIndex(row, col, s.Plain.Cols); s.Inverse {
				s.Plain.From(row, col)[0] = s.Shuffled.FlatByte(index)
			} else {
				s.Shuffled.Data[index] = s.Plain.Byte(row, col)
			}
		}
	}
}
