// Command asm writes the vector kernels of package cpu. Each is described once, over a machine of either width.
// What a kernel computes is said by its portable twin, which has the same name without the suffix.
package main

import (
	"flag"
	"log"
	"os"
	"regexp"

	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/reg"
)

// A format says how many elements share a scale.
type format struct {
	name  string
	block int
}

var formats = []format{{"MX", 32}, {"NV", 16}}

var machines = map[string]*machine{
	"avx2":   {suffix: "AVX2", lanes: 8},
	"avx512": {suffix: "AVX512", lanes: 16, wide: true},
}

func main() {
	name := flag.String("set", "", "avx2 or avx512")
	flag.Parse()
	m, ok := machines[*name]
	if !ok {
		log.Fatalf("unknown instruction set %q", *name)
	}
	if m.wide {
		m.pairs()
		m.awqLookUp()
		vendor()
	} else { // AVX-512 borrows these
		m.gather()
		floatControl()
		for _, f := range formats {
			m.roundBlocks(f)
			m.splitters(f)
		}
	}
	m.conversions()
	m.combine()
	m.sigmoidGate()
	m.norms()
	m.scaleDecoders()
	m.decodeBytes()
	m.decodeInt16()
	m.floatTiled()
	m.strayKernels()
	m.awq()
	m.tryGrids()
	for _, f := range formats {
		m.maxima(f)
		m.encode(f)
		m.expand(f)
		m.correctBlocks(f)
		m.decodeFloats(f)
		m.intDirect(f)
		m.floatDirect(f)
		m.digitDirect(f)
		m.intTiled(f)
		m.int16Tiled(f)
	}
	Generate()
	if !m.wide {
		refuseHighRegisters(flag.Lookup("out").Value.String())
	}
}

// refuseHighRegisters guards against avo's allocator, which silently takes AVX-512's registers when 16 are too few.
func refuseHighRegisters(path string) {
	text, err := os.ReadFile(path)
	if err != nil {
		log.Fatal(err)
	}
	if line := regexp.MustCompile(`.*\b[XY](1[6-9]|[23]\d)\b.*`).Find(text); line != nil {
		log.Fatalf("%s needs more than 16 vector registers: %s", path, line)
	}
}

// vendor writes what returns the first four letters of the maker's name.
func vendor() {
	TEXT("vendor", NOSPLIT, "func() uint32")
	XORL(reg.EAX, reg.EAX)
	XORL(reg.ECX, reg.ECX)
	CPUID()
	Store(reg.EBX, ReturnIndex(0))
	RET()
}

// floatControl writes the accessors of MXCSR.
func floatControl() {
	TEXT("floatControl", NOSPLIT, "func() uint32")
	result, _ := ReturnIndex(0).Resolve()
	STMXCSR(result.Addr)
	RET()

	TEXT("setFloatControl", NOSPLIT, "func(control uint32)")
	control, _ := Param("control").Resolve()
	LDMXCSR(control.Addr)
	RET()
}
