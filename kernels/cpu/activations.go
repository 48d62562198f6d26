package cpu

import (
	"encoding/binary"
	"math"

	"aiter_go/quant"
)

// activations are the rows of a product's X, prepared once for the kernels and padded with zeros to whole pieces.
type activations struct {
	data   []byte
	stride int
	// block is the size of the intBlocks that make up a row, or 0 for rows of float32.
	block int
}

// An intBlock is a block of activations as int8, in intOrder; a correction that undoes weightOffset, in a form that is
// the instruction set's own; and half of what an int8 of 1 stands for, as a float32, since FP4 weights are doubled.
type intBlock []byte

const intBlockTrailer = 8

func intBlockAt(row []byte, index, block int) intBlock {
	return row[index*(block+intBlockTrailer):][:block+intBlockTrailer]
}

// intOrder puts the even ones of every eight elements first, as the nibbles of a word come apart.
func intOrder(k int) int { return k&^7 | k&1<<2 | k&7>>1 }

func (b intBlock) halfUnit() float32 {
	return math.Float32frombits(binary.LittleEndian.Uint32(b[len(b)-4:]))
}

var (
	doubledE2M1 = [16]int8(tabulate(16, func(code byte) int8 { return int8(2 * quant.DecodeE2M1(code)) }))
	pairBytes   = [256]uint64(tabulate(256, func(pair byte) uint64 {
		return uint64(byte(doubledE2M1[pair&15])) | uint64(byte(doubledE2M1[pair>>4]))<<32
	}))
)

// setFP4 stores twice the value of each code.
func (b intBlock) setFP4(codes []byte, scale float32) {
	var seen uint64
	for i := 0; i < len(b)-intBlockTrailer; i += 8 {
		c := (*[4]byte)(codes[i/2:])
		eight := pairBytes[c[0]] | pairBytes[c[1]]<<8 | pairBytes[c[2]]<<16 | pairBytes[c[3]]<<24
		binary.LittleEndian.PutUint64(b[i:], eight)
		seen |= eight
	}
	if seen == 0 && finite(scale) {
		scale = 0 // a block of zeros has a subnormal scale, and those are slow to multiply on Intel
	}
	b.setHalfUnit(scale / 4)
}

func (b intBlock) setHalfUnit(halfUnit float32) {
	binary.LittleEndian.PutUint32(b[len(b)-4:], math.Float32bits(halfUnit))
}

// newActivations returns a layout, without its memory.
func newActivations(block, depth int) activations {
	x := activations{block: block}
	// An odd number of cache lines spreads the rows over all sets of the cache.
	x.stride = 64 * (quant.CeilDiv(x.offset(quant.RoundUp(depth, pieceDepth)), 64) | 1)
	return x
}

// offset returns the number of bytes that precede element k, which starts a block, in its row.
func (x *activations) offset(k int) int {
	if x.block == 0 {
		return 4 * k
	}
	return k / x.block * (x.block + intBlockTrailer)
}

func (x *activations) row(m int) []byte { return x.data[m*x.stride:][:x.stride] }

func (x *activations) value(m, k int) float64 {
	if x.block == 0 {
		return float64(view[float32](x.row(m))[k])
	}
	b := intBlockAt(x.row(m), k/x.block, x.block)
	return 2 * float64(int8(b[intOrder(k%x.block)])) * float64(b.halfUnit())
}

// prepare fills a segment of the activations of a whole product, for one of its preparedUnits.
func (w *worker) prepare(t *tile, unit, first, count int) {
	switch t.method {
	case paired:
		w.preparePairs(t, unit*sheetRows, first, count)
	case split:
		w.prepareSplit(t, unit, first, count)
	default:
		w.prepareRow(t, unit, first, count)
	}
}

func (w *worker) prepareRow(t *tile, index, first, count int) {
	p, x, row := &t.plan, &t.job.X, t.xRow(index)
	dst, format := p.x.row(index)[p.x.offset(first):], w.forFormat(p.job.W.Format)
	padded := quant.RoundUp(count, pieceDepth)
	switch {
	case p.x.block == 0:
		w.load(view[float32](dst), &x.Data, row, first, count)
		return
	case x.Format == quant.Dense && !p.job.QuantizeX:
		w.load(w.values[:], &x.Data, row, first, count)
		w.roundToInt8(format, dst, w.values[:padded])
	default:
		scales, values := w.loadFP4(p, x, row, first, count), scaleValues(format.block)
		for i, scale := range scales {
			intBlockAt(dst, i, format.block).setFP4(w.codeBytes[i*format.block/2:], values[scale])
		}
		clear(dst[p.x.offset(len(scales)*format.block):p.x.offset(padded)])
	}
	format.correctBlocks(dst, padded/format.block)
}

// loadFP4 fills w.codeBytes with a segment of x, quantized if need be, and returns its scales.
func (w *worker) loadFP4(p *plan, x *quant.Operand, row, first, count int) []byte {
	scales := w.scaleBytes[:quant.CeilDiv(count, p.x.block)]
	if p.job.QuantizeX {
		w.load(w.values[:], &x.Data, row, first, count)
		ahead := address(x.Data.From(row, first), segment*x.Data.DType.Bytes())
		return w.quantizeMX(w.codeBytes[:len(scales)*quant.PieceBytes], p.rounding, ahead)
	}
	loadCodes(w.codeBytes[:], x, row, first, count)
	loadScales(scales, x, row, first/p.x.block)
	return scales
}

// roundToInt8 makes intBlocks of whole pieces of values. The largest magnitude of a block becomes 127.
func (w *worker) roundToInt8(format *blockKernels, dst []byte, values []float32) {
	const least = 0x1p-110 // keeps factor and unit normal
	blocks := len(values) / format.block
	format.maxima(w.largest[:], values, blocks)
	for i, bits := range w.largest[:blocks] {
		largest := math.Float32frombits(bits)
		if bits >= infinityBits {
			clear(values[i*format.block:][:format.block])
			w.factors[i] = 0
		} else {
			w.factors[i] = 127 / max(largest, least)
		}
		if bits != 0 {
			largest = max(largest, least)
		}
		intBlockAt(dst, i, format.block).setHalfUnit(largest * (1.0 / 254))
	}
	format.roundBlocks(dst, values, w.factors[:], len(values)/pieceDepth)
}
