package main

import (
	. "github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/ir"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// Go's assembler knows neither AMX nor VDPBF16PS, so those are written as bytes, on fixed registers.

// raw emits an instruction, and tells avo's allocator which registers it uses.
func raw(inputs, outputs []Op, bytes ...byte) {
	for i, b := range bytes {
		instruction := &ir.Instruction{Opcode: "BYTE", Operands: []Op{U8(b)}}
		if i == len(bytes)-1 {
			instruction.Inputs, instruction.Outputs = inputs, outputs
		}
		Instruction(instruction)
	}
}

// The prefixes of VEX and EVEX.
const (
	noPrefix = iota
	prefix66
	prefixF3
	prefixF2
)

// vex returns an instruction of the map 0F38 up to its opcode.
func vex(prefix, source, opcode byte, rest ...byte) []byte {
	return append([]byte{0xC4, 0xE2, ^source&15<<3 | prefix, opcode}, rest...)
}

func ldtilecfg(from Mem) {
	LEAQ(from, reg.RAX)
	Comment("LDTILECFG (AX)")
	raw([]Op{reg.RAX}, nil, vex(noPrefix, 0, 0x49, 0)...)
}

func sttilecfg(to Mem) {
	LEAQ(to, reg.RAX)
	Comment("STTILECFG (AX)")
	raw([]Op{reg.RAX}, nil, vex(prefix66, 0, 0x49, 0)...)
}

// moveTile loads or stores a tile. The stride must be one of the first eight registers.
func moveTile(mnemonic string, tile int, at Mem, stride reg.GPPhysical) {
	prefix := map[string]byte{"TILELOADD": prefixF2, "TILELOADDT1": prefix66, "TILESTORED": prefixF3}[mnemonic]
	LEAQ(at, reg.RAX)
	Commentf("%s TMM%d, (AX)(%s*1)", mnemonic, tile, stride.Asm())
	raw([]Op{reg.RAX, stride}, nil, vex(prefix, 0, 0x4B, byte(tile<<3|4), byte(stride.PhysicalIndex())<<3)...)
}

func tdpbf16ps(sums, a, b int) {
	Commentf("TDPBF16PS TMM%d, TMM%d, TMM%d", sums, a, b)
	raw(nil, nil, vex(prefixF3, byte(b), 0x5C, byte(0xC0|sums<<3|a))...)
}

func zmm(index int) reg.Physical { return reg.Vector.Lookup(reg.Index(index), reg.S512) }

func vdpbf16ps(sums, a, b int) {
	Commentf("VDPBF16PS Z%d, Z%d, Z%d", sums, a, b)
	high := ^(sums>>3&1<<7 | b>>4<<6 | b>>3&1<<5 | sums>>4<<4) & 0xF0
	raw([]Op{zmm(sums), zmm(a), zmm(b)}, []Op{zmm(sums)},
		0x62, byte(high|2), byte(^a&15<<3|4|prefixF3), byte(0x40|^a>>4&1<<3), 0x52, byte(0xC0|sums&7<<3|b&7))
}
