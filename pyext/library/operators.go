package main

import "aiter_go/pyext"

// operators is what Python can call. The positions are those of the schemas in aiter_go._ops, followed by the results.
// A position that is skipped holds an argument, such as a dtype, that only the allocation of the results needs.
var operators = map[string]func(a args) error{
	"quantize": func(a args) error {
		return pyext.Quantize(a.host(), a.tensor(0), a.text(1), a.text(2), a.tensor(4), a.tensor(5))
	},
	"round_to_e2m1": func(a args) error { return pyext.RoundToE2M1(a.host(), a.tensor(0), a.tensor(1)) },
	"gated_quantize": func(a args) error {
		return pyext.GatedQuantize(a.host(), a.tensor(0), a.text(1), a.text(2), a.tensor(3), a.tensor(4))
	},
	"norm_quantize": func(a args) error {
		return pyext.NormQuantize(a.host(), a.tensor(0), a.tensor(1), a.real(2), a.tensor(3), a.tensor(4), a.real(5),
			a.tensor(6), a.text(7), a.tensor(9), a.tensor(10), a.tensor(11), a.tensor(12), a.tensor(13))
	},
	"quantize_nvfp4": func(a args) error {
		return pyext.QuantizeNVFP4(a.host(), a.tensor(0), a.tensor(1), a.tensor(2), a.tensor(3), a.tensor(4))
	},
	"quantize_awq": func(a args) error {
		return pyext.QuantizeAWQ(a.host(), a.tensor(0), a.integer(1), a.tensor(2), a.tensor(3), a.tensor(4))
	},

	"dequantize": func(a args) error {
		return pyext.Dequantize(a.host(), a.tensor(0), a.tensor(1), a.tensor(2), a.integer(3), a.tensor(5))
	},
	"decode_e2m1": func(a args) error { return pyext.DecodeE2M1(a.host(), a.tensor(0), a.tensor(1)) },
	"decode_e8m0": func(a args) error { return pyext.DecodeE8M0(a.host(), a.tensor(0), a.tensor(1)) },
	"awq_dequantize": func(a args) error {
		return pyext.DequantizeAWQ(a.host(), a.tensor(0), a.tensor(1), a.tensor(2), a.tensor(3))
	},

	"shuffle_weight": func(a args) error {
		return pyext.ShuffleWeight(a.host(), a.tensor(0), a.integer(1), a.integer(2) != 0, a.tensor(3))
	},
	"e8m0_shuffle": func(a args) error { return pyext.ShuffleScales(a.host(), a.text(0), a.tensor(1), a.tensor(2)) },
	"e8m0_unshuffle": func(a args) error {
		return pyext.UnshuffleScales(a.host(), a.tensor(0), a.integer(1), a.integer(2), a.tensor(3))
	},

	"gemm":     func(a args) error { return gemm(a, a.tensor(12)) },
	"gemm_out": func(a args) error { return gemm(a, a.tensor(11)) },
	"awq_gemm": func(a args) error {
		return pyext.GemmAWQ(a.host(), a.tensor(0), a.tensor(1), a.tensor(2), a.tensor(3), a.tensor(4), a.tensor(5))
	},
	"nvfp4_gemv":     gemv,
	"nvfp4_gemv_out": gemv,

	"describe_plan": func(a args) error { return a.reply(pyext.DescribePlan(a.integer(0), a.text(1), a.integer(2))) },
	"precompile":    func(a args) error { return a.reply(pyext.Precompile(a.integer(0), a.text(1), a.integer(2))) },
	"tilings":       func(a args) error { return a.reply(pyext.Tilings()) },
	"force_plan":    func(a args) error { return pyext.ForcePlan(a.text(0)) },
	"read":          func(a args) error { return pyext.Read(a.host(), a.tensor(0), a.tensor(1)) },

	"info":                  func(a args) error { return a.reply(pyext.Info()) },
	"set_library_dirs":      func(a args) error { return pyext.SetLibraryDirs(a.text(0)) },
	"instruction_sets":      func(a args) error { return a.reply(pyext.InstructionSets()) },
	"force_instruction_set": func(a args) error { return pyext.ForceInstructionSet(a.text(0)) },
}

func gemm(a args, out uintptr) error {
	return pyext.Gemm(a.host(), a.text(0), a.tensor(1), a.tensor(2), a.tensor(3), a.tensor(4), a.tensor(5),
		a.tensor(6), a.integer(7), a.real(8), a.real(9), a.text(10), out)
}

func gemv(a args) error {
	return pyext.GemvNVFP4(a.host(), a.tensor(0), a.tensor(1), a.tensor(2), a.tensor(3), a.tensor(4))
}
