package cuda

import (
	"errors"
	"runtime"
	"sync"
	"unsafe"

	"aiter_go/gpu"
	"aiter_go/quant"
)

// Layer describes GEMMs on contiguous, aligned tensors without naming any, to ask about their plans.
type Layer struct {
	N, K      int
	Format    quant.Format
	Group     int  // AWQ only
	Shuffled  bool // the weights, and MXFP4 scales
	DType     quant.DType
	PackedX   bool // the activations come in the weights' format, and DType is only the result's
	QuantizeX bool
	Bias      bool // one row of DType
	Precision quant.Precision
}

var placeholder = func() []byte {
	memory := make([]byte, 32)
	return memory[-uintptr(unsafe.Pointer(&memory[0]))%16:]
}()

func placeholderMatrix(dtype quant.DType, rows, cols int) quant.Matrix {
	return quant.NewMatrix(placeholder, dtype, rows, cols)
}

func (l *Layer) operand(rows int) quant.Operand {
	o := quant.Operand{Format: l.Format, Rows: rows, K: l.K, Group: l.Group}
	if l.Format == quant.AWQ {
		o.Data = placeholderMatrix(quant.I32, l.K, rows/quant.AWQColumns)
		o.Zeros = placeholderMatrix(quant.I32, o.Blocks(), rows/quant.AWQColumns)
		o.Scales = placeholderMatrix(l.DType, o.Blocks(), rows)
		return o
	}
	o.Data, o.Scales = placeholderMatrix(quant.U8, rows, l.K/2), placeholderMatrix(quant.U8, rows, o.Blocks())
	o.ScalesShuffled = l.Shuffled && l.Format == quant.MXFP4
	return o
}

func (l *Layer) job(m int) *quant.Gemm {
	job := &quant.Gemm{W: l.operand(l.N), QuantizeX: l.QuantizeX, Precision: l.Precision}
	job.W.Shuffled, job.Out = l.Shuffled, placeholderMatrix(l.DType, m, l.N)
	job.X = quant.Operand{Rows: m, K: l.K, Data: placeholderMatrix(l.DType, m, l.K)}
	if l.Bias {
		job.Bias = job.Out
		job.Bias.RowStride = 0
	}
	if l.PackedX {
		job.X = l.operand(m)
	}
	return job
}

// Describe says how a call with m rows of activations would run on a device.
func (l *Layer) Describe(ordinal, m int) (string, error) {
	device, err := gpu.OpenFor(ordinal, 0)
	if err != nil {
		return "", err
	}
	job := l.job(m)
	o, fast := operandsOf(job)
	if !fast {
		return "plain", nil
	}
	p, err := planFor(device, problemOf(job, o))
	if err != nil {
		return "", err
	}
	return p.String() + " " + deliveryOf(&p, job, o).String(), nil
}

// Precompile loads every kernel that calls with 1 to mostM rows of activations need, and returns their number.
func (l *Layer) Precompile(ordinal, mostM int) (int, error) {
	device, err := gpu.OpenFor(ordinal, 0)
	if err != nil {
		return 0, err
	}
	loads := map[any]func() error{}
	for m := 1; m <= mostM; m = plannedM(m) + 1 {
		job := l.job(m)
		o, fast := operandsOf(job)
		if !fast {
			if job.QuantizeX {
				job.X = l.operand(m)
				job.X.ScalesShuffled = false // see Gemm.Quantized
			}
			addLoad(loads, device, gemmPlainKernel, plainVariantOf(job))
			continue
		}
		p, err := planFor(device, problemOf(job, o))
		if err != nil {
			return 0, err
		}
		addLoad(loads, device, gemmKernel, variantOf(&p, job, o))
		if !p.resident {
			kernel, variant := stageOf(&p, o)
			addLoad(loads, device, kernel, variant)
		}
	}
	return len(loads), inParallel(loads)
}

func addLoad[V comparable](loads map[any]func() error, device *gpu.Device, f *family[V], variant V) {
	loads[variant] = func() error {
		_, err := f.load(device, variant)
		return err
	}
}

func inParallel(tasks map[any]func() error) error {
	var group sync.WaitGroup
	turns, failures := make(chan struct{}, runtime.GOMAXPROCS(0)), make(chan error, len(tasks))
	for _, task := range tasks {
		turns <- struct{}{}
		group.Go(func() {
			err := errors.New("compiling a kernel panicked")
			defer func() {
				_ = recover()
				failures <- err
				<-turns
			}()
			err = task()
		})
	}
	group.Wait()
	for range tasks {
		if err := <-failures; err != nil {
			return err
		}
	}
	return nil
}
