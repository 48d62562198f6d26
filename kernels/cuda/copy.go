package cuda

import (
	"slices"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

type copyVariant struct{ unitBytes int }

type shuffleScalesVariant struct{ inverse bool }

var (
	copyKernel          = &family[copyVariant]{name: "copy"}
	shuffleScalesKernel = &family[shuffleScalesVariant]{name: "shuffle_scales"}
	readKernel          = &family[struct{}]{name: "read"}
)

// Copy implements backend.Backend.
func (Backend) Copy(host backend.Host, job *quant.Copy) error {
	bits := 16 | job.RunBytes | int(address(job.Dst)|address(job.Src))
	for _, axis := range job.Axes {
		bits |= axis.DstStrideBytes | axis.SrcStrideBytes
	}
	unit := bits & -bits
	params := struct {
		dst, src         uintptr
		units, axisCount int
		axes             [quant.MaxAxes + 1]quant.Axis
	}{dst: address(job.Dst), src: address(job.Src), units: job.Runs() * job.RunBytes / unit}
	axes := append(params.axes[:0], job.Axes...)
	axes = append(axes, quant.Axis{Count: job.RunBytes / unit, DstStrideBytes: unit, SrcStrideBytes: unit})
	slices.Reverse(axes)
	params.axisCount = len(axes)
	return run(host, copyKernel, copyVariant{unit}, looping(params.units), &params)
}

// ShuffleScales implements backend.Backend.
func (Backend) ShuffleScales(host backend.Host, job *quant.ShuffleScales) error {
	params := struct {
		plain, shuffled matrix
		rows, items     int
	}{matrixOf(&job.Plain), matrixOf(&job.Shuffled), job.Plain.Rows, job.Shuffled.Rows * job.Shuffled.Cols / 4}
	if job.Inverse {
		params.items = job.Plain.Rows * job.Plain.Cols
	}
	return run(host, shuffleScalesKernel, shuffleScalesVariant{job.Inverse}, looping(params.items), &params)
}

// Read only reads the whole 16-byte pieces of two aligned regions. It is the benchmark's yardstick.
func Read(host backend.Host, first, second []byte) error {
	params := struct {
		data    [2]uintptr
		vectors [2]int
	}{[2]uintptr{address(first), address(second)}, [2]int{len(first) / 16, len(second) / 16}}
	return run(host, readKernel, struct{}{}, threadEach((len(first)+len(second))/64+1), &params)
}
