package kernels

import (
	"cmp"
	"slices"
)

// needApartFrom refuses a result that shares a byte with another tensor or with itself. Views that only interleave,
// such as two column ranges of one buffer, are accepted.
func (t *Tensor) needApartFrom(others []*Tensor) {
	span := t.spanBytes()
	if span == 0 {
		return
	}
	if !t.contiguousFrom(0) && t.overlapsItself() {
		refuse("%v has shape %v and strides %v, so its elements overlap: expected each to have its own memory",
			t.name, shape(t.Shape), shape(t.Strides))
	}
	for _, other := range others {
		otherSpan := other.spanBytes()
		// The distance from t's first byte to just after the other's last.
		reach := int(uintptr(other.Data)) + otherSpan - int(uintptr(t.Data))
		if otherSpan > 0 && reach > 0 && reach < span+otherSpan && t.overlaps(other, reach) {
			refuse("%v overlaps %v in memory, expected an output that shares no byte with an input", t.name, other.name)
		}
	}
}

// overlaps counts t's elements forward from its first, and the other's backward from its last: then both add up.
func (t *Tensor) overlaps(other *Tensor, reach int) bool {
	var buffer [8]term
	terms := other.appendTerms(t.appendTerms(buffer[:0]))
	return reachable(terms, reach-other.DType.Bytes-t.DType.Bytes+1, reach-1)
}

// overlapsItself looks for a step between two elements that moves no byte. It tries each axis as the first one
// that the step moves along, forward; the later axes may go either way.
func (t *Tensor) overlapsItself() bool {
	var buffer, trial [8]term
	terms := t.appendTerms(buffer[:0])
	for i, first := range terms {
		steps, target := append(trial[:0], term{first.stride, first.most - 1}), -first.stride
		for _, later := range terms[i+1:] {
			steps = append(steps, term{later.stride, 2 * later.most})
			target += later.stride * later.most
		}
		if reachable(steps, target, target) {
			return true
		}
	}
	return false
}

// term is stride, in bytes, times any whole number from 0 to most.
type term struct{ stride, most int }

func (t *Tensor) appendTerms(terms []term) []term {
	for axis, size := range t.Shape {
		if size > 1 {
			terms = append(terms, term{t.Strides[axis] * t.DType.Bytes, size - 1})
		}
	}
	return terms
}

// searchSteps bounds the search, which is NP-hard in general. Slices of one buffer need a few steps for each axis;
// strides that exhaust the bound count as overlapping.
const searchSteps = 1 << 20

// reachable reports whether the terms can add up to a value from low to high. It reorders them.
func reachable(terms []term, low, high int) bool {
	slices.SortFunc(terms, func(a, b term) int { return cmp.Compare(b.stride, a.stride) })
	merged, total := terms[:0], 0
	for _, next := range terms {
		total += next.stride * next.most
		if last := len(merged) - 1; last >= 0 && merged[last].stride == next.stride {
			merged[last].most += next.most
		} else if next.stride > 0 {
			merged = append(merged, next)
		}
	}
	steps := searchSteps
	return search(merged, total, low, high, &steps)
}

// search takes the terms by falling stride, and the largest sum that they reach.
func search(terms []term, total, low, high int, steps *int) bool {
	if high < 0 || low > total {
		return false
	}
	if *steps--; len(terms) == 0 || *steps < 0 {
		return true
	}
	first := terms[0]
	rest := total - first.stride*first.most
	for count := min(high/first.stride, first.most); count >= 0 && count*first.stride+rest >= low; count-- {
		if search(terms[1:], rest, low-count*first.stride, high-count*first.stride, steps) {
			return true
		}
	}
	return false
}
