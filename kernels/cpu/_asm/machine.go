package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type vector = reg.VecVirtual

// A machine is an instruction set with vectors of so many 32-bit lanes. A panel of weights is two vectors of rows.
type machine struct {
	suffix string
	lanes  int
	wide   bool // AVX-512

	constants map[string]Mem
	labels    int
}

func (m *machine) bytes() int { return 4 * m.lanes }

// pick chooses between the values for AVX2 and AVX-512.
func pick[T any](m *machine, narrow, wide T) T {
	if m.wide {
		return wide
	}
	return narrow
}

func (m *machine) vector() vector { return pick(m, YMM, ZMM)() }

// do emits an instruction whose result is a new vector.
func (m *machine) do(instruction func(...Op), operands ...Op) vector {
	result := m.vector()
	instruction(append(operands, result)...)
	return result
}

func (m *machine) load(from Op) vector { return m.do(VMOVUPS, from) }

func (m *machine) broadcast(from Op) vector { return m.do(VBROADCASTSS, from) }

func (m *machine) zero() vector {
	v := m.vector()
	VXORPS(v, v, v)
	return v
}

// local returns memory on the stack that starts a cache line.
func (m *machine) local(bytes int) Mem { return m.localAligned(bytes, 64) }

func (m *machine) localAligned(bytes, alignment int) Mem {
	Attributes(0) // the frame may be too large for NOSPLIT
	memory := clone(AllocLocal(bytes + alignment).Offset(alignment - 1))
	ANDQ(I32(-alignment), memory.Base)
	return memory
}

// table returns a constant vector, given the value of each lane.
func (m *machine) table(lane func(i int) uint32) Mem {
	words := make([]uint32, m.lanes)
	for i := range words {
		words[i] = lane(i)
	}
	key := fmt.Sprint(words)
	if _, ok := m.constants[key]; !ok {
		if m.constants == nil {
			m.constants = map[string]Mem{}
		}
		m.constants[key] = GLOBL(fmt.Sprintf("constant%d", len(m.constants)), RODATA|NOPTR)
		for i := 0; i < m.lanes; i += 2 {
			DATA(4*i, U64(uint64(words[i])|uint64(words[i+1])<<32))
		}
	}
	return m.constants[key]
}

func (m *machine) bits(word uint32) Mem { return m.table(func(int) uint32 { return word }) }

func (m *machine) float(v float32) Mem { return m.bits(math.Float32bits(v)) }

// byteTable returns 16 bytes, repeated as VPSHUFB wants them.
func (m *machine) byteTable(entry func(i int) byte) Mem {
	return m.table(func(lane int) (word uint32) {
		for i := range 4 {
			word |= uint32(entry(lane%4*4+i)) << (8 * i)
		}
		return word
	})
}

// kernel emits a function. Its body finds the parameters with pointer, integer and scalar.
func (m *machine) kernel(name, signature string, body func()) {
	TEXT(name+m.suffix, NOSPLIT, "func"+signature)
	Pragma("noescape")
	m.labels = 0
	body()
	VZEROUPPER()
	RET()
}

func pointer(name string) Mem { return Mem{Base: Load(Param(name).Base(), GP64())} }

func integer(name string) reg.Register { return Load(Param(name), GP64()) }

// argument returns where a parameter lies, for those that are not worth a register.
func argument(name string) Mem {
	basic, err := Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return basic.Addr
}

func (m *machine) scalar(name string) vector { return m.broadcast(argument(name)) }

func clone(p Mem) Mem {
	other := GP64()
	LEAQ(p, other)
	return Mem{Base: other}
}

func advance(p Mem, bytes int) { ADDQ(U32(bytes), p.Base) }

// while emits "for ; count >= step; count -= step".
func (m *machine) while(count reg.Register, step int, body func()) {
	m.labels++
	loop, done := fmt.Sprint("loop", m.labels), fmt.Sprint("done", m.labels)
	SUBQ(U32(step), count)
	JL(LabelRef(done))
	Label(loop)
	body()
	SUBQ(U32(step), count)
	JGE(LabelRef(loop))
	Label(done)
	ADDQ(U32(step), count)
}

// times emits a loop that runs count times.
func (m *machine) times(count int, body func()) {
	left := GP64()
	MOVQ(U32(count), left)
	m.while(left, 1, body)
}

// unless emits a body that the jump skips.
func (m *machine) unless(jump func(Op), body func()) {
	m.labels++
	skip := fmt.Sprint("skip", m.labels)
	jump(LabelRef(skip))
	body()
	Label(skip)
}

// either emits two bodies, of which the jump chooses the second.
func (m *machine) either(jump func(Op), first, second func()) {
	m.labels++
	done := fmt.Sprint("done", m.labels)
	m.unless(jump, func() {
		first()
		JMP(LabelRef(done))
	})
	second()
	Label(done)
}

// prefetch asks for the next bytes at ahead, and moves it on.
func prefetch(ahead Mem, bytes int) {
	for offset := 0; offset < bytes; offset += 64 {
		PREFETCHT1(ahead.Offset(offset))
	}
	advance(ahead, bytes)
}

// e2m1 returns the value of a code.
func e2m1(code int) float32 {
	magnitude := [8]float64{0, 0.5, 1, 1.5, 2, 3, 4, 6}[code&7]
	return float32(math.Copysign(magnitude, float64(7-code)))
}

// e2m1Table holds the value of code i in lane i.
func (m *machine) e2m1Table() Mem {
	return m.table(func(code int) uint32 { return math.Float32bits(e2m1(code)) })
}

// nibbleLoader returns what loads one nibble into the bottom of each lane, from the word that holds eight lanes'
// nibbles at the given bit offsets. The higher bits of a lane are garbage.
func (m *machine) nibbleLoader(offset func(lane int) int) func(from Mem) vector {
	shifts := m.load(m.table(func(i int) uint32 { return uint32(offset(i % 8)) }))
	if !m.wide {
		return func(from Mem) vector { return m.do(VPSRLVD, shifts, m.broadcast(from)) }
	}
	word := m.load(m.table(func(i int) uint32 { return uint32(i / 8) }))
	return func(from Mem) vector { return m.do(VPSRLVD, shifts, m.do(VPERMD, m.do(VPBROADCASTQ, from), word)) }
}

// storeReduced combines all lanes of v, which it overwrites, and stores the one result.
func (m *machine) storeReduced(dst Mem, v vector, combine func(...Op)) {
	other := m.vector()
	if m.wide {
		VEXTRACTI64X4(U8(1), v, other.AsY())
		combine(other.AsY(), v.AsY(), v.AsY())
	}
	VEXTRACTI128(U8(1), v.AsY(), other.AsX())
	for _, order := range []U8{0b01001110, 0b10110001} {
		combine(other.AsX(), v.AsX(), v.AsX())
		VPSHUFD(order, v.AsX(), other.AsX())
	}
	combine(other.AsX(), v.AsX(), v.AsX())
	VMOVD(v.AsX(), dst)
}
