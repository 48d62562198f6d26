package quant

import (
	"bytes"
	"slices"
	"testing"
)

func counting(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(1 + i%251)
	}
	return data
}

// permuted lists the indices of an array of the given shape after its axes were put in another order.
func permuted(shape []int, order ...int) []int {
	indices := []int{0}
	for _, axis := range order {
		stride := 1
		for _, size := range shape[axis+1:] {
			stride *= size
		}
		var next []int
		for _, index := range indices {
			for i := range shape[axis] {
				next = append(next, index+i*stride)
			}
		}
		indices = next
	}
	return indices
}

func TestShuffledWeightsAreATransposition(t *testing.T) {
	const rows, rowBytes = 32, 48
	for to, from := range permuted([]int{rows / 16, 16, rowBytes / 16, 16}, 0, 2, 1, 3) {
		equal(t, "index", ShuffledWeightIndex(from/rowBytes, from%rowBytes, rowBytes), to)
	}
}

func TestShuffledScalesAreATransposition(t *testing.T) {
	const rows, padded = 64, 24
	for to, from := range permuted([]int{rows / 32, 2, 16, padded / 8, 2, 4}, 0, 3, 5, 2, 4, 1) {
		equal(t, "index", ShuffledScaleIndex(from/padded, from%padded, padded), to)
		equal(t, "index with padded columns", ShuffledScaleIndex(from/padded, from%padded, padded-7), to)
	}
}

func TestShuffleScalesPadsWithZerosAndInverts(t *testing.T) {
	const rows, cols = 33, 6
	plain := NewMatrix(counting(rows*cols), U8, rows, cols)
	shuffled := NewMatrix(counting(256*8), U8, 256, 8)
	(&ShuffleScales{Plain: plain, Shuffled: shuffled}).Run()
	equal(t, "zeros", bytes.Count(shuffled.Data, []byte{0}), 256*8-rows*cols)
	equal(t, "element (17, 5)", shuffled.Data[64+4+2+1], plain.Byte(17, 5))

	back := NewMatrix(make([]byte, rows*cols), U8, rows, cols)
	(&ShuffleScales{Plain: back, Shuffled: shuffled, Inverse: true}).Run()
	equal(t, "round trip", string(back.Data), string(plain.Data))
}

func TestAWQOrder(t *testing.T) {
	for col, shift := range slices.Repeat([]int{0, 16, 4, 20, 8, 24, 12, 28}, 2) {
		equal(t, "shift", AWQShift(col), shift)
	}
}

func TestCopyTransposes(t *testing.T) {
	job := Copy{Dst: make([]byte, 12), Src: []byte("aabbccddeeff"), Axes: []Axis{{3, 4, 2}, {2, 2, 6}}, RunBytes: 2}
	for run := range job.Runs() {
		job.Move(run)
	}
	equal(t, "result", string(job.Dst), "aaddbbeeccff")
}

func TestStridedMatrix(t *testing.T) {
	columnMajor := Matrix{Data: []byte("adbecf"), Rows: 2, Cols: 3, RowStride: 1, ColStride: 2}
	for i, want := range []byte("abcdef") {
		equal(t, "flat byte", columnMajor.FlatByte(i), want)
	}
	gaps := Matrix{Rows: 2, Cols: 3, RowStride: 4, ColStride: 1}
	equal(t, "column-major has contiguous rows", columnMajor.RowsAreContiguous(), false)
	equal(t, "gaps have contiguous rows", gaps.RowsAreContiguous(), true)
	equal(t, "gaps are contiguous", gaps.Contiguous(), false)
	gaps.Rows = 1
	equal(t, "one row is contiguous", gaps.Contiguous(), true)
}
