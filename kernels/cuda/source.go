package cuda

import (
	"embed"
	"fmt"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

//go:embed src
var files embed.FS

// headers holds every source file, by its path in src.
var headers = sync.OnceValue(func() map[string]string {
	texts := map[string]string{}
	_ = fs.WalkDir(files, "src", func(path string, entry fs.DirEntry, _ error) error { // embedded files always read
		if !entry.IsDir() {
			text, _ := files.ReadFile(path)
			texts[strings.TrimPrefix(path, "src/")] = string(text)
		}
		return nil
	})
	return texts
})

// enums are the values of common/enums.cuh.
var enums = map[string]any{
	"U8": quant.U8, "BF16": quant.BF16, "F16": quant.F16, "F32": quant.F32, "I32": quant.I32, "I64": quant.I64,
	"E4M3": quant.E4M3, "VECTOR": vector,
	"DENSE": quant.Dense, "MXFP4": quant.MXFP4, "NVFP4": quant.NVFP4, "AWQ": quant.AWQ,
	"PLAIN": plain, "SHUFFLED": shuffled, "SHUFFLED_STRIDED": shuffledStrided,
	"NO_ACTIVATION": quant.NoActivation, "SILU": quant.SiLU, "GELU": quant.GELU, "GELU_TANH": quant.GELUTanh,
	"CLAMPED_SWIGLU": quant.ClampedSwiGLU, "SQUARED_RELU": quant.SquaredReLU,
	"EVEN": quant.Even, "RCEIL": quant.RCeil,
	"BATCHED": plan.Batched, "SORTED": plan.Sorted, "PER_SLOT": plan.PerSlot,
	"HALVES": quant.Halves, "RUNS_16": quant.Runs16, "ALTERNATE": quant.Alternate,
}

// writeVariant declares a struct's fields as constants of the same names. Embedded structs are flattened.
func writeVariant(text *strings.Builder, variant reflect.Value) {
	for field, value := range variant.Fields() {
		switch {
		case field.Anonymous:
			writeVariant(text, value)
		case value.Kind() == reflect.Struct:
			fmt.Fprintf(text, "  struct %s {\n", field.Name)
			writeVariant(text, value)
			text.WriteString("  };\n")
		case value.Kind() == reflect.Bool:
			fmt.Fprintf(text, "  static constexpr bool %s = %t;\n", field.Name, value.Bool())
		default:
			fmt.Fprintf(text, "  static constexpr int %s = %d;\n", field.Name, value.Int())
		}
	}
}

// writeFieldChecks asserts that the kernel's Params has each field of a Go struct, by the same name, at the same
// offset and of the same size.
func writeFieldChecks(text *strings.Builder, prefix string, offset uintptr, params reflect.Type) {
	for field := range params.Fields() {
		name, at := prefix+field.Name, offset+field.Offset
		switch {
		case field.Name == "_":
		case field.Anonymous:
			writeFieldChecks(text, prefix, at, field.Type)
		case field.Type.Kind() == reflect.Struct:
			writeFieldChecks(text, name+".", at, field.Type)
		default:
			fmt.Fprintf(text, "CHECK_FIELD(%s, %d, %d);\n", name, at, field.Type.Size())
		}
	}
}

// generate writes all that Go knows and a kernel needs: its variant's constants before the file, and after it the
// assertions that both sides agree on their constants and the parameters.
func generate(file string, variant any, shared map[string]any, params reflect.Type) string {
	var text strings.Builder
	text.WriteString("struct Variant {\n")
	writeVariant(&text, reflect.ValueOf(variant))
	text.WriteString("};\n")
	if v, ok := variant.(interface{ macros() string }); ok {
		text.WriteString(v.macros())
	}
	fmt.Fprintf(&text, "#include %q\n", file)
	for _, constants := range []map[string]any{enums, shared} {
		for _, name := range slices.Sorted(maps.Keys(constants)) {
			fmt.Fprintf(&text, "static_assert(%s == %d);\n", name, constants[name])
		}
	}
	writeFieldChecks(&text, "", 0, params)
	fmt.Fprintf(&text, "static_assert(sizeof(Params) == %d);\n", params.Size())
	return text.String()
}
