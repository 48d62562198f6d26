package pyext

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"aiter_go/kernels"
	"aiter_go/kernels/backend"
)

// An operator is a function of package kernels, with the type of its arguments erased.
type operator struct {
	args reflect.Type
	// take returns a zeroed struct, which run gives back.
	take func() unsafe.Pointer
	run  func(host backend.Host, args unsafe.Pointer) error
}

func define[Args any](function func(backend.Host, *Args) error) operator {
	idle := sync.Pool{New: func() any { return new(Args) }}
	return operator{
		args: reflect.TypeFor[Args](),
		take: func() unsafe.Pointer { return unsafe.Pointer(idle.Get().(*Args)) },
		run: func(host backend.Host, memory unsafe.Pointer) error {
			args := (*Args)(memory)
			err := function(host, args)
			*args = *new(Args)
			idle.Put(args)
			return err
		},
	}
}

// Kind is the type of a field of an operator's arguments.
type Kind int

// Unused is the kind of the name "_", which goes to no field.
const (
	Unused Kind = iota
	Tensor
	Integer
	Bool
	Real
	OptionalReal
	Text
)

var kinds = map[reflect.Type]Kind{
	reflect.TypeFor[kernels.Tensor]():       Tensor,
	reflect.TypeFor[int]():                  Integer,
	reflect.TypeFor[kernels.Flags]():        Integer,
	reflect.TypeFor[bool]():                 Bool,
	reflect.TypeFor[float64]():              Real,
	reflect.TypeFor[kernels.OptionalReal](): OptionalReal,
	reflect.TypeFor[string]():               Text,
}

// Field is where one argument goes.
type Field struct {
	Kind   Kind
	Offset uintptr
}

// Binding is an operator, and the field for each position of a call.
type Binding struct {
	operator
	Fields []Field
}

// Bind reads a signature, which is an operator's name and then those of its arguments and results, between spaces.
// The name up_global_scale means the field UpGlobalScale, or Up.GlobalScale. Every field must be named, once.
func Bind(signature string) (*Binding, error) {
	name, list, _ := strings.Cut(signature, " ")
	op, known := operators[name]
	if !known {
		return nil, fmt.Errorf("aiter_go has no operator %q", name)
	}
	binding, fields := &Binding{operator: op}, map[string]Field{}
	collect(fields, op.args, "", 0)
	for word := range strings.FieldsSeq(list) {
		key := strings.ReplaceAll(word, "_", "")
		field, found := fields[key]
		if !found && key != "" {
			return nil, fmt.Errorf("%v has no field left for the argument %s of %s", op.args, word, name)
		}
		delete(fields, key)
		binding.Fields = append(binding.Fields, field)
	}
	if len(fields) > 0 {
		return nil, fmt.Errorf("%s has no argument for the fields %v of %v", name, slices.Sorted(maps.Keys(fields)), op.args)
	}
	return binding, nil
}

func collect(fields map[string]Field, args reflect.Type, prefix string, offset uintptr) {
	for i := range args.NumField() {
		field := args.Field(i)
		name := prefix + strings.ToLower(field.Name)
		if kind, plain := kinds[field.Type]; plain {
			fields[name] = Field{kind, offset + field.Offset}
		} else if field.Anonymous {
			collect(fields, field.Type, prefix, offset+field.Offset)
		} else {
			collect(fields, field.Type, name, offset+field.Offset)
		}
	}
}

// NewArgs returns a zeroed struct of the operator's arguments, for the caller to fill.
func (b *Binding) NewArgs() unsafe.Pointer { return b.take() }

// Run calls the operator, and takes the struct back.
func (b *Binding) Run(host uintptr, args unsafe.Pointer) error { return b.run(hostAt(host), args) }
