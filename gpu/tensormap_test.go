package gpu

import (
	"encoding/binary"
	"slices"
	"testing"
)

func TestMapTensor(t *testing.T) {
	useFakeDriver(t)
	kernel, second := load(t, 0, 0), must(Open(1))(t)
	// The fake driver writes the device, the address and the swizzle, then each axis's size, stride and box.
	for _, c := range []struct {
		tensor Tensor
		want   []uint32
	}{
		{Tensor{4096, 800, 16, [4]Axis{{7, 1024, 128}}, false}, []uint32{1, 4096, 0, 200, 4, 4, 7, 1024, 128}},
		{Tensor{16, 64, 32, [4]Axis{{1, 64, 1}}, true}, []uint32{1, 16, 32, 16, 4, 8, 1, 64, 1}},
		{Tensor{16, 64, 64, [4]Axis{{1, 64, 1}}, true}, []uint32{1, 16, 64, 16, 4, 16, 1, 64, 1}},
		{
			Tensor{32, 128, 128, [4]Axis{{9, 4096, 4}, {2, 512, 2}, {4, 128, 4}, {3, 1024, 3}}, true},
			[]uint32{1, 32, 128, 32, 4, 32, 9, 4096, 4, 2, 512, 2, 4, 128, 4, 3, 1024, 3},
		},
	} {
		var out TensorMap
		check(t, second.MapTensor(c.tensor, &out))
		seen := make([]uint32, len(c.want)+1)
		must(binary.Decode(out[:], binary.NativeEndian, seen))(t)
		if !slices.Equal(seen, append(c.want, 0)) {
			t.Errorf("%+v: the driver saw %v", c.tensor, seen)
		}
	}

	wantError(t, second.MapTensor(Tensor{16, 64, 64, [4]Axis{{1, 64, 257}}, false}, new(TensorMap)), "cuda:1", "257")
	if after := launch(t, kernel, oneBlock); after.Device != 0 || after.Depth != 0 {
		t.Errorf("the thread was left changed: %+v", after)
	}
}
