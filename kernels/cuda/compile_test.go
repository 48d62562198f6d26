package cuda

import (
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"aiter_go/gpu"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

var (
	stackFrame    = regexp.MustCompile(`(\d+) bytes stack frame`)
	declaration   = regexp.MustCompile(`static constexpr \w+`)
	usedRegisters = regexp.MustCompile(`Used (\d+) registers`)
)

// compile fails on what makes a kernel slow without making it wrong, and returns the registers of a thread.
func compile(t *testing.T, source gpu.Source, arch string) int {
	t.Helper()
	if _, _, err := gpu.NVRTC(); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	source.Options = []string{"--ptxas-options=-v"}
	_, log, err := gpu.Compile(source, arch)
	if err != nil {
		t.Fatal(err)
	}
	localBytes, _ := strconv.Atoi(stackFrame.FindStringSubmatch(log)[1])
	allowed := 0
	if strings.Contains(source.Text, "mxfp4_f16") {
		allowed = 64 // a few addresses make way for the other bands
	} else if arch == "sm_100" && strings.Contains(log, " 0 bytes spill stores") {
		allowed = localBytes // there NVRTC keeps some tilings' sums in local memory
	}
	if localBytes > allowed || strings.Contains(log, "Performance Loss") || strings.Contains(log, "warning") {
		variant, _, _ := strings.Cut(source.Text, "#")
		t.Errorf("%s\n%s", strings.Join(strings.Fields(declaration.ReplaceAllString(variant, "")), " "), log)
	}
	registers, _ := strconv.Atoi(usedRegisters.FindStringSubmatch(log)[1])
	return registers
}

func TestSmallKernelsCompile(t *testing.T) {
	bf16, oddF32, shuffledScales := access(quant.BF16)+vector, access(quant.F32), scaleForm{true, true}
	first, second := normAccess{bf16, bf16, bf16, bf16, bf16}, normAccess{x: oddF32, weight: bf16, out: oddF32}
	sources := []gpu.Source{
		copyKernel.source(copyVariant{16}),
		readKernel.source(struct{}{}),
		quantizeKernel.source(quantizeVariant{scaleForm{}, oddF32, 4, 1, 1, true, quant.GELU}),
		normQuantizeKernel.source(normVariant{shuffledScales, first, second, 256, 4}),
		quantizeAWQKernel.source(quantizeAWQVariant{quant.F16}),
		roundBlocksKernel.source(roundBlocksVariant{quant.MXFP4, quant.F32, true}),
		roundBlocksKernel.source(roundBlocksVariant{quant.AWQ, quant.BF16, true}),
		dequantizeKernel.source(dequantizeVariant{quant.MXFP4, plain, plain, true, bf16}),
		dequantizeKernel.source(dequantizeVariant{quant.NVFP4, shuffledStrided, plain, false, oddF32}),
		dequantizeAWQKernel.source(dequantizeAWQVariant{bf16, 4}),
	}
	for _, either := range []bool{false, true} {
		sources = append(sources,
			shuffleScalesKernel.source(shuffleScalesVariant{either}),
			quantizeKernel.source(quantizeVariant{shuffledScales, bf16, 8, 4, 4, either, quant.SiLU}),
			quantizeNVFP4Kernel.source(nvfp4Variant{bf16, either}),
			roundBlocksKernel.source(roundBlocksVariant{quant.NVFP4, quant.F32, either}))
	}
	for _, arch := range []string{"sm_80", "sm_90a"} {
		t.Run(arch, func(t *testing.T) {
			t.Parallel()
			for _, source := range sources {
				compile(t, source, arch)
			}
		})
	}
}

func TestAFieldThatOnlyGoHasDoesNotCompile(t *testing.T) {
	compile(t, readKernel.source(struct{}{}), "sm_80")
	type swapped struct {
		vectors [2]int
		data    [2]uintptr
	}
	_ = swapped{vectors: [2]int{}, data: [2]uintptr{}} // only reflection reads the fields
	source := (&family[struct{}, swapped]{file: readKernel.file}).source(struct{}{})
	if _, _, err := gpu.Compile(source, "sm_80"); err == nil || !strings.Contains(err.Error(), "disagree on vectors") {
		t.Errorf("got %v", err)
	}
}

// compilePlans compiles each kernel that the layers use at those M, once.
func compilePlans(t *testing.T, arch string, layers []Layer, ms ...int) {
	r := &rehearsal{card: plan.Cards[strings.Replace(arch, "sm_90a", "H100", 1)], kernels: map[kernel]bool{}}
	for _, layer := range layers {
		r.override, _ = plan.ParseOverride(layer.Override)
		for _, m := range ms {
			if err := layer.rehearse(r, m); err != nil {
				t.Fatal(err)
			}
		}
	}
	compileRehearsed(t, arch, r)
}

func compileRehearsed(t *testing.T, arch string, r *rehearsal) {
	for k := range r.kernels {
		var variant gemmVariant
		switch gemm := k.(type) {
		case member[gemmVariant, product]:
			variant = gemm.variant
		case member[gemmVariant, productWithMaps]:
			variant = gemm.variant
		}
		t.Run(arch+" "+k.source().Name, func(t *testing.T) {
			t.Parallel()
			registers := compile(t, k.source(), arch)
			if variant.ConsumerRegisters > 0 && registers != variant.LaunchRegisters() {
				t.Errorf("%v: with %d registers at launch, the consumers would wait for theirs for ever", variant.Tiling, registers)
			}
		})
	}
}

func fused(n, k int) Layer {
	return Layer{N: n, K: k, Format: quant.MXFP4, Shuffled: true, DType: quant.BF16, QuantizeX: true}
}

var everyKind = []Layer{
	fused(14336, 4096),
	{N: 4096, K: 2880, Format: quant.MXFP4, DType: quant.BF16, PackedX: true, Precision: quant.FP8},
	{N: 4096, K: 4096, Format: quant.MXFP4, DType: quant.F16},
	{N: 8192, K: 8192, Format: quant.NVFP4, DType: quant.BF16},
	{N: 6144, K: 4096, Format: quant.AWQ, Group: 128, DType: quant.F16},
}

var (
	swiGLU  = quant.Gate{Activation: quant.SiLU}
	experts = []Layer{
		{
			N: 5760, K: 2880, Format: quant.MXFP4, DType: quant.BF16, BiasType: quant.BF16, DownBiasType: quant.F32,
			Gate:    quant.Gate{Activation: quant.ClampedSwiGLU, Pairing: quant.Alternate},
			Routing: plan.Routing{PerToken: 4, Experts: 32, AllExperts: 32},
		},
		{
			N: 1536, K: 2048, Format: quant.NVFP4, Shuffled: true, DType: quant.BF16, Gate: swiGLU, RowGlobals: true,
			Routing: plan.Routing{PerToken: 8, Experts: 128, AllExperts: 256}, Masked: true,
		},
		{
			N: 28672, K: 4096, Format: quant.AWQ, Group: 128, DownGroup: 64, ScaleType: quant.F16, DType: quant.BF16, Gate: swiGLU,
			Routing: plan.Routing{PerToken: 2, Experts: 8, AllExperts: 8}, WeighFirst: true,
		},
	}
	withoutTensorCores = []Layer{
		{N: 8, K: 48, Format: quant.AWQ, Group: 16, DType: quant.F16},
		{N: 6, K: 48, Format: quant.MXFP4, DType: quant.F32, QuantizeX: true},
		{N: 96, K: 48, Format: quant.NVFP4, DType: quant.F32, Gate: swiGLU, Routing: experts[0].Routing, WeighFirst: true},
	}
)

func TestHopperPlansCompile(t *testing.T) {
	compilePlans(t, "sm_90a", everyKind, 1, 16, 64, 192, 640, 4096)
	compilePlans(t, "sm_90a", []Layer{fused(2880, 512), fused(2112, 7168), fused(28672, 8192)}, 8, 32, 48, 96, 256)
}

func TestInOrderPlansCompile(t *testing.T) {
	mxfp4, nvfp4 := Layer{N: 1024, K: 4096, Format: quant.MXFP4, DType: quant.BF16}, everyKind[3]
	mxfp4.Override, nvfp4.Override = "wgmma in-order tile=256x128 warps=8x1 split=1 persm=1", "wgmma in-order tile=256x128 warps=8x1 split=2 persm=1"
	threadsLoad := mxfp4
	threadsLoad.K = 2880
	compilePlans(t, "sm_90a", []Layer{mxfp4, nvfp4, threadsLoad}, 512)
}

func TestFP8ActivationsCompile(t *testing.T) {
	r := &rehearsal{card: plan.Cards["H100"], kernels: map[kernel]bool{}}
	for _, c := range []struct{ m, k, gap int }{{4, 4096, 0}, {16, 4096, 1}, {4096, 4096, 0}, {3, 48, 0}} {
		job := (&Layer{N: 4096, K: c.k, Format: quant.MXFP4, DType: quant.BF16}).gemm(c.m)
		job.X.Data.DType, job.XFactors = quant.E4M3, placeholderMatrix(quant.F32, c.m, 1)
		job.X.Data.RowStride += c.gap
		if err := (Backend{}).Gemm(r, job); err != nil {
			t.Fatal(err)
		}
	}
	compileRehearsed(t, "sm_90a", r)
}

func TestWeightOnlyFP8Compiles(t *testing.T) {
	layer := Layer{N: 8192, K: 4096, Format: quant.MXFP4, DType: quant.F16, Precision: quant.FP8, Gate: swiGLU}
	compilePlans(t, "sm_90a", []Layer{layer}, 4096)
}

func TestInvariantPlansCompile(t *testing.T) {
	layers := []Layer{fused(4096, 14336), everyKind[4], experts[1]}
	for i := range layers {
		layers[i].BatchInvariant = true
	}
	compilePlans(t, "sm_90a", layers, 1, 4096)
}

func TestExpertsCompile(t *testing.T) {
	compilePlans(t, "sm_90a", experts, 1, 32, 4096)
	compilePlans(t, "sm_90a", withoutTensorCores, 3)
	compilePlans(t, "sm_80", slices.Concat(experts[1:2], withoutTensorCores), 256)
}

func TestPlansOfOtherCardsCompile(t *testing.T) {
	compilePlans(t, "sm_80", everyKind, 1, 16, 4096)
	for _, arch := range []string{"sm_86", "sm_89", "sm_100", "sm_120"} {
		compilePlans(t, arch, everyKind[:1], 1, 16, 4096)
	}
}
