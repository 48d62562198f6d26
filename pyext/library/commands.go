package main

import "aiter_go/pyext"

// commands are the calls that are no torch operators. They take their few arguments by position.
var commands = map[string]func(a args) error{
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
