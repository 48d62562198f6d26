package cuda

import (
	"slices"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type copyVariant struct{ unitBytes int }

type axis struct{ count, dstStrideBytes, srcStrideBytes int }

type copyParams struct {
	dst, src         uintptr
	units, axisCount int
	axes             [quant.MaxAxes + 1]axis
}

type shuffleScalesVariant struct{ inverse bool }

type shuffleScalesParams struct {
	plain, shuffled matrix
	rows, items     int
}

type readParams struct {
	data    [2]uintptr
	vectors [2]int
}

var (
	copyKernel          = &family[copyVariant, copyParams]{file: "layout/copy"}
	shuffleScalesKernel = &family[shuffleScalesVariant, shuffleScalesParams]{file: "layout/shuffle_scales"}
	readKernel          = &family[struct{}, readParams]{file: "layout/read"}
)

// Copy implements backend.Backend.
func (Backend) Copy(host backend.Host, job *quant.Copy) error {
	bits := 16 | job.RunBytes | int(address(job.Dst)|address(job.Src))
	for _, axis := range job.Axes {
		bits |= axis.DstStrideBytes | axis.SrcStrideBytes
	}
	unit := bits & -bits
	params := copyParams{dst: address(job.Dst), src: address(job.Src), units: job.Runs() * job.RunBytes / unit}
	axes := append(params.axes[:0], axis{job.RunBytes / unit, unit, unit})
	for _, a := range slices.Backward(job.Axes) {
		axes = append(axes, axis{a.Count, a.DstStrideBytes, a.SrcStrideBytes})
	}
	params.axisCount = len(axes)
	return run(host, copyKernel, copyVariant{unit}, looping(params.units), &params)
}

// ShuffleScales implements backend.Backend.
func (Backend) ShuffleScales(host backend.Host, job *quant.ShuffleScales) error {
	params := shuffleScalesParams{
		matrixOf(&job.Plain), matrixOf(&job.Shuffled), job.Plain.Rows, job.Shuffled.Rows * job.Shuffled.Cols / 4,
	}
	if job.Inverse {
		params.items = job.Plain.Rows * job.Plain.Cols
	}
	return run(host, shuffleScalesKernel, shuffleScalesVariant{job.Inverse}, looping(params.items), &params)
}

// Read only reads the whole 16-byte pieces of two aligned regions. It is the benchmark's yardstick.
func Read(host backend.Host, first, second []byte) error {
	params := readParams{[2]uintptr{address(first), address(second)}, [2]int{len(first) / 16, len(second) / 16}}
	return run(host, readKernel, struct{}{}, threadEach((len(first)+len(second))/64+1), &params)
}
