package cpu

import (
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// GroupedGemm runs the reference.
func (Backend) GroupedGemm(host backend.Host, job *quant.GroupedGemm) error {
	return newCall(host).each(job.Routing.Slots(), 16*job.W.N*job.W.K, func(_ *worker, slot int) { job.Slot(slot) })
}

// Experts runs the reference.
func (Backend) Experts(host backend.Host, job *quant.Experts) error {
	return newCall(host).each(1, 1, func(*worker, int) { job.Run() })
}
