package cuda

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"aiter_go/gpu"
	"aiter_go/quant"
)

var (
	spills        = regexp.MustCompile(`[1-9]\d* bytes spill`)
	localArrays   = regexp.MustCompile(`[1-9]\d* bytes stack frame`)
	usedRegisters = regexp.MustCompile(`Used (\d+) registers`)
)

// compile fails on what makes a kernel slow without making it wrong, and returns the registers of a thread.
func compile[V comparable](t *testing.T, f *family[V], variant V, arch string) int {
	t.Helper()
	if _, _, err := gpu.NVRTC(); err != nil && os.Getenv("CI") == "" {
		t.Skip(err)
	}
	source := f.source(variant)
	source.Options = []string{"--ptxas-options=-v"}
	_, log, err := gpu.Compile(source, arch)
	if err != nil {
		t.Fatal(err)
	}
	local := localArrays.MatchString(log) && arch != "sm_100" // there NVRTC keeps some tilings' sums in local memory
	if local || spills.MatchString(log) || strings.Contains(log, "Performance Loss") || strings.Contains(log, "warning") {
		t.Errorf("%s\n%s", source.Text, log)
	}
	registers, _ := strconv.Atoi(usedRegisters.FindStringSubmatch(log)[1])
	return registers
}

func TestSmallKernelsCompile(t *testing.T) {
	bf16, oddF32, shuffledScales := access(quant.BF16)+vector, access(quant.F32), scaleForm{true, true}
	for _, arch := range []string{"sm_80", "sm_90a"} {
		t.Run(arch, func(t *testing.T) {
			t.Parallel()
			compile(t, copyKernel, copyVariant{16}, arch)
			compile(t, readKernel, struct{}{}, arch)
			for _, either := range []bool{false, true} {
				compile(t, shuffleScalesKernel, shuffleScalesVariant{either}, arch)
				compile(t, quantizeKernel, quantizeVariant{shuffledScales, bf16, 8, 4, 4, either, quant.SiLU}, arch)
				compile(t, quantizeNVFP4Kernel, nvfp4Variant{bf16, either}, arch)
			}
			compile(t, quantizeKernel, quantizeVariant{scaleForm{}, oddF32, 4, 1, 1, true, quant.GELU}, arch)
			first, second := normAccess{bf16, bf16, bf16, bf16, bf16}, normAccess{x: oddF32, weight: bf16, out: oddF32}
			compile(t, normQuantizeKernel, normVariant{shuffledScales, first, second, 256, 4}, arch)
			compile(t, quantizeAWQKernel, awqVariant{quant.F16}, arch)
			compile(t, dequantizeKernel, dequantizeVariant{quant.MXFP4, plain, plain, true, bf16}, arch)
			compile(t, dequantizeKernel, dequantizeVariant{quant.NVFP4, shuffledStrided, plain, false, oddF32}, arch)
			compile(t, dequantizeAWQKernel, dequantizeAWQVariant{bf16, 4}, arch)
			compile(t, gemmPlainKernel, plainVariant{wFormat: quant.AWQ, xType: quant.F16, outType: quant.F16}, arch)
			compile(t, gemmPlainKernel, plainVariant{xFormat: quant.MXFP4, wFormat: quant.MXFP4, outType: quant.F32}, arch)
		})
	}
}

// compilePlans compiles what the planner chooses for each layer at each M, once.
func compilePlans(t *testing.T, arch string, layers []Layer, ms ...int) {
	seen := map[any]bool{}
	once := func(variant any, name string, test func(t *testing.T)) {
		if !seen[variant] {
			seen[variant] = true
			t.Run(arch+" "+name, func(t *testing.T) { t.Parallel(); test(t) })
		}
	}
	for _, layer := range layers {
		for _, m := range ms {
			job := layer.job(m)
			o, _ := operandsOf(job)
			p := planOn(allCards()[arch], problemOf(job, o))
			once(variantOf(&p, job, o), fmt.Sprint(layer.Format, " ", p.tiling), func(t *testing.T) {
				registers := compile(t, gemmKernel, variantOf(&p, job, o), arch)
				if p.workerRegisters > 0 && registers != p.launchRegisters() {
					t.Errorf("with %d registers at launch, the workers would wait for theirs for ever", registers)
				}
			})
			if kernel, variant := stageOf(&p, o); !p.resident {
				once(variant, kernel.name, func(t *testing.T) { compile(t, kernel, variant, arch) })
			}
		}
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

func TestHopperPlansCompile(t *testing.T) {
	compilePlans(t, "sm_90a", everyKind, 1, 16, 64, 192, 640, 4096)
	compilePlans(t, "sm_90a", []Layer{fused(2880, 512), fused(2112, 7168), fused(28672, 8192)}, 8, 32, 48, 96, 256)
}

func TestPlansOfOtherCardsCompile(t *testing.T) {
	compilePlans(t, "sm_80", everyKind, 1, 16, 4096)
	for _, arch := range []string{"sm_86", "sm_89", "sm_100", "sm_120"} {
		compilePlans(t, arch, everyKind[:1], 1, 16, 4096)
	}
}
