package gpu

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"unsafe"
)

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one with %q", err, part)
		}
	}
}

// lacking skips a test that cannot run here. CI has to run them all.
func lacking(t testing.TB, what any) {
	t.Helper()
	if os.Getenv("CI") == "true" {
		t.Fatal(what)
	}
	t.Skip(what)
}

func useDriver(t testing.TB, file string) {
	previous := driverFile
	driverFile = file
	loadedDriver.Store(nil)
	t.Cleanup(func() {
		driverFile = previous
		loadedDriver.Store(nil)
	})
}

// useFakeDriver also gives the test an empty cache, and one OS thread, as the driver's state belongs to the thread.
func useFakeDriver(t testing.TB) {
	libraryDir := filepath.Dir(needNVRTC(t))
	headers, _ := filepath.Glob(filepath.Join(libraryDir, "../../*/include/cuda.h"))
	if len(headers) == 0 {
		lacking(t, "no cuda.h near "+libraryDir)
	}
	file := filepath.Join(t.TempDir(), "libfake.so")
	build := exec.Command("cc", "-shared", "-fPIC", "-I", filepath.Dir(headers[0]), "-o", file, "testdata/fake_driver.c")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	useDriver(t, file)
	t.Setenv("AITER_GO_CACHE_DIR", filepath.Join(t.TempDir(), "cache"))
	t.Setenv("AITER_GO_CACHE_MB", "")
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
}

// report is the fake driver's account of a launch.
type report struct {
	Device, SMs, Depth, Pushes, CaptureMode int64
	Grid, Block, Cluster                    [3]int64
	Dependent, SharedBytes, Stream          int64
}

func load(t testing.TB, ordinal, sharedBytes int) *Kernel {
	t.Helper()
	return must(must(Open(ordinal))(t).Load(testSource, "kernel", sharedBytes))(t)
}

func launch(t testing.TB, k *Kernel, l Launch) (seen report) {
	t.Helper()
	check(t, k.Launch(l, unsafe.Pointer(&seen)))
	return seen
}

var oneBlock = Launch{Grid: [3]int{1, 1, 1}, Threads: 32}

func TestMissingDriverSaysWhatToInstall(t *testing.T) {
	useDriver(t, "libabsent.so.1")
	_, err := Open(0)
	wantError(t, err, "libabsent.so.1", "install NVIDIA's driver")

	useDriver(t, "libm.so.6")
	_, err = Open(0)
	wantError(t, err, "too old", "has no cu", "install NVIDIA's driver")
}

func TestDriverThatFailedToStartIsTriedAgain(t *testing.T) {
	useFakeDriver(t)
	t.Setenv("FAKE_NO_DEVICE", "1")
	_, err := Open(0)
	wantError(t, err, "CUDA_ERROR_NO_DEVICE")
	check(t, os.Unsetenv("FAKE_NO_DEVICE"))
	if count := must(DeviceCount())(t); count != 3 {
		t.Errorf("got %d devices, want 3", count)
	}
}

func TestOpen(t *testing.T) {
	useFakeDriver(t)
	d := must(Open(0))(t)
	want := Limits{9, 0, 132, 232448, 233472, 3.35232e12}
	if d.Limits != want || d.Name != "Fake 0" || d.Arch() != "sm_90a" || d.DriverVersion() != "13.2" {
		t.Errorf("got %+v, %s, driver %s", d, d.Arch(), d.DriverVersion())
	}
	if must(Open(0))(t) != d {
		t.Error("a second Open gave another Device")
	}
	if second := must(Open(1))(t); second.Ordinal != 1 || second.Arch() != "sm_86" {
		t.Errorf("got %+v", second)
	}
	_, err := Open(2)
	wantError(t, err, "cuda:2", "Fake 2 is sm_75", "sm_80")
	for _, ordinal := range []int{-1, 3} {
		_, err = Open(ordinal)
		wantError(t, err, "3 device(s)")
	}
}

func TestACardWithoutAMemoryClockGetsABandwidth(t *testing.T) {
	useFakeDriver(t)
	if d := must(Open(1))(t); d.MemoryBytesPerSecond != 1.32e12 || !d.BandwidthIsAssumed {
		t.Errorf("got %+v", d)
	}
	if must(Open(0))(t).BandwidthIsAssumed {
		t.Error("a reported bandwidth counts as assumed")
	}
}

func TestContextIsSwitchedOnlyWhenNeededAndRestored(t *testing.T) {
	useFakeDriver(t)
	first, second := load(t, 0, 0), load(t, 1, 0)
	before := launch(t, first, oneBlock)
	if before.Device != 0 || before.Depth != 0 || before.CaptureMode != 0 {
		t.Fatalf("loading left the thread changed: %+v", before)
	}
	if again := launch(t, first, oneBlock); again != before {
		t.Errorf("a launch on the current device switched context: %+v, then %+v", before, again)
	}
	if seen := launch(t, second, oneBlock); seen.Device != 1 {
		t.Errorf("a kernel of device 1 ran on device %d", seen.Device)
	}

	// Failures restore the thread too.
	var seen report
	wantError(t, second.Launch(Launch{Grid: [3]int{1, 1, 1}, Threads: 2048}, unsafe.Pointer(&seen)), "CUDA error 1")
	_, err := second.MaxClusters(2048, 2)
	wantError(t, err, "CUDA error 1")
	_, err = second.device.Load(testSource, "absent", 0)
	wantError(t, err, "absent", "cuda:1", "CUDA_ERROR_NOT_FOUND")
	if after := launch(t, first, oneBlock); after.Device != 0 || after.Depth != 0 || after.CaptureMode != 0 {
		t.Errorf("the thread was left changed: %+v", after)
	}
}

func TestLaunchAttributes(t *testing.T) {
	useFakeDriver(t)
	hopper, ampere := load(t, 0, 227<<10), load(t, 1, 0) // all there is, though the kernel declares some itself
	const stream = 0x7f12_3456_789a
	for _, c := range []struct {
		kernel        *Kernel
		cluster       int
		dependent     bool
		wantCluster   [3]int64
		wantDependent int64
	}{
		{hopper, 0, false, [3]int64{}, 0},
		{hopper, 1, true, [3]int64{}, 1},
		{hopper, 4, false, [3]int64{4, 1, 1}, 0},
		{hopper, 8, true, [3]int64{8, 1, 1}, 1},
		{ampere, 0, true, [3]int64{}, 0},
	} {
		seen := launch(t, c.kernel, Launch{[3]int{24, 3, 0}, 384, 0, c.cluster, c.dependent, stream})
		if seen.Grid != [3]int64{24, 3, 1} || seen.Block != [3]int64{384, 1, 1} || seen.Stream != stream ||
			seen.Cluster != c.wantCluster || seen.Dependent != c.wantDependent {
			t.Errorf("%+v: the driver saw %+v", c, seen)
		}
	}
	if seen := launch(t, hopper, Launch{Grid: [3]int{1}, Threads: 32, SharedBytes: 200 << 10}); seen.SharedBytes != 200<<10 {
		t.Errorf("the launch had %d bytes of shared memory", seen.SharedBytes)
	}
	for cluster, want := range map[int]int{0: 132, 1: 132, 8: 16} {
		if got := must(hopper.MaxClusters(128, cluster))(t); got != want {
			t.Errorf("MaxClusters(128, %d) = %d, want %d", cluster, got, want)
		}
	}
}

func TestSizesOutOfRangeAreRefused(t *testing.T) {
	useFakeDriver(t)
	kernel := load(t, 0, 0)
	for _, blocks := range []int{-1, 1<<32 + 1} {
		var seen report
		wantError(t, kernel.Launch(Launch{Grid: [3]int{blocks, 1, 1}, Threads: 32}, unsafe.Pointer(&seen)), "out of range")
	}
	_, err := kernel.device.Load(testSource, "kernel", 232449)
	wantError(t, err, "232449", "232448")
}

func TestHotPathDoesNotAllocate(t *testing.T) {
	useFakeDriver(t)
	kernel := load(t, 0, 0)
	allocations := testing.AllocsPerRun(100, func() {
		var params report
		if _, err := OpenFor(0, greenStream); err != nil || kernel.Launch(oneBlock, unsafe.Pointer(&params)) != nil {
			t.Fatal("the launch failed")
		}
		var out TensorMap
		check(t, kernel.device.MapTensor(Tensor{16, 64, 64, [4]Axis{{1, 64, 1}}, false}, &out))
	})
	if allocations != 0 {
		t.Errorf("%v allocations per launch", allocations)
	}
}

func TestLoadUsesAndMendsTheCache(t *testing.T) {
	useFakeDriver(t)
	disk, key := configuredCache(), keyOf(testSource, "sm_90a", must(loadNVRTC())(t).identity())
	load(t, 0, 0)
	compiled := disk.get(key)
	if compiled == nil {
		t.Fatal("Load stored nothing")
	}

	marked := []byte("\x7fELF, which only the fake driver accepts")
	disk.put(key, marked)
	load(t, 0, 0)
	if !bytes.Equal(disk.get(key), marked) {
		t.Error("Load compiled a kernel that was cached")
	}

	disk.put(key, []byte("a whole entry that the driver refuses"))
	load(t, 0, 0)
	if !bytes.Equal(disk.get(key), compiled) {
		t.Error("Load did not replace an entry that the driver refused")
	}

	t.Setenv("AITER_GO_CACHE_DIR", filepath.Join(disk.dir, key.fileName(), "below a file"))
	launch(t, load(t, 0, 0), oneBlock)
}

func TestLoadsInParallel(t *testing.T) {
	useFakeDriver(t)
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			d, err := Open(i % 2)
			if err == nil {
				_, err = d.Load(testSource, "kernel", 0)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	group.Wait()
	if status := Cache(); status.Entries != 2 {
		t.Errorf("want one entry per architecture, got %+v", status)
	}
}

func BenchmarkLaunch(b *testing.B) {
	useFakeDriver(b)
	kernel := load(b, 0, 0)
	for b.Loop() {
		var params report
		if _, err := OpenFor(0, primaryStream); err != nil || kernel.Launch(oneBlock, unsafe.Pointer(&params)) != nil {
			b.Fatal("the launch failed")
		}
	}
}
