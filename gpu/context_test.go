package gpu

import "testing"

// The fake driver's streams, both on device 0.
const primaryStream, greenStream = 0x500, 0x600

func useGreenContext(t *testing.T, id, sms string) {
	t.Setenv("FAKE_GREEN_ID", id)
	t.Setenv("FAKE_GREEN_SMS", sms)
}

func TestWorkGoesToTheStreamsContext(t *testing.T) {
	useFakeDriver(t)
	useGreenContext(t, "10", "16")
	type where struct{ device, sms int }
	expect := func(current string, ordinal int, stream uintptr, want where) {
		t.Helper()
		d := must(OpenFor(ordinal, stream))(t)
		seen := launch(t, must(d.Load(testSource, "kernel", 0))(t), Launch{Grid: [3]int{1}, Threads: 32, Stream: stream})
		if got := (where{int(seen.Device), int(seen.SMs)}); got != want || d.SMs != want.sms {
			t.Errorf("%s is current, stream %#x: planned for %d SMs and ran on %+v, want %+v", current, stream, d.SMs, got, want)
		}
		if whole := must(Open(ordinal))(t); (d == whole) != (want.sms == whole.SMs) {
			t.Errorf("%s is current, stream %#x: got %+v", current, stream, d)
		}
	}
	for _, current := range []string{"primary", "green", "none"} {
		defaultSMs := 132
		if current != "primary" {
			t.Setenv("FAKE_CURRENT", current)
		}
		if current == "green" {
			defaultSMs = 16
		}
		for stream := range uintptr(3) {
			expect(current, 0, stream, where{0, defaultSMs})
		}
		expect(current, 0, primaryStream, where{0, 132})
		expect(current, 0, greenStream, where{0, 16})
		expect(current, 1, 0, where{1, 132})
	}
}

func TestAContextIsNotTakenForTheOneWhoseHandleItGot(t *testing.T) {
	useFakeDriver(t)
	useGreenContext(t, "10", "16")
	first := must(OpenFor(0, greenStream))(t)
	if must(OpenFor(0, greenStream))(t) != first {
		t.Error("one context gave two Devices")
	}
	useGreenContext(t, "11", "16")
	if must(OpenFor(0, greenStream))(t) == first {
		t.Error("a new context got the Device, and so the kernels, of a destroyed one")
	}
}

func TestClustersAreCountedInTheContext(t *testing.T) {
	useFakeDriver(t)
	useGreenContext(t, "10", "6")
	kernel := must(must(OpenFor(0, greenStream))(t).Load(testSource, "kernel", 0))(t)
	for cluster, want := range map[int]int{2: 3, 4: 1, 8: 0} {
		if got := must(kernel.MaxClusters(128, cluster))(t); got != want {
			t.Errorf("MaxClusters(128, %d) = %d, want %d", cluster, got, want)
		}
	}
}
