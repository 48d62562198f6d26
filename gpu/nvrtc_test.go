package gpu

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var testSource = Source{
	Name:    "test.cu",
	Text:    "#include \"params.cuh\"\nextern \"C\" __global__ void kernel(Params p) { *p.out = value; }",
	Headers: map[string]string{"params.cuh": "struct Params { int *out; };\ninline constexpr int value = VALUE;"},
	Options: []string{"-DVALUE=7", "--ptxas-options=-v"},
}

// needNVRTC returns the compiler's file.
func needNVRTC(t testing.TB) string {
	_, path, err := NVRTC()
	if err != nil {
		lacking(t, err)
	}
	return path
}

func TestCompile(t *testing.T) {
	needNVRTC(t)
	for _, arch := range []string{"sm_80", "sm_90a"} {
		cubin, log, err := Compile(testSource, arch)
		check(t, err)
		if !bytes.HasPrefix(cubin, []byte("\x7fELF")) || !strings.Contains(log, "'kernel' for '"+arch+"'") {
			t.Errorf("%s: %d bytes, and the log:\n%s", arch, len(cubin), log)
		}
	}
}

func TestCompileErrorsCarryTheLog(t *testing.T) {
	needNVRTC(t)
	_, _, err := Compile(Source{Name: "broken.cu", Text: "\nint x = undeclared;"}, "sm_80")
	wantError(t, err, "broken.cu(2)", "undeclared")
	_, _, err = Compile(testSource, "sm_1")
	wantError(t, err, "sm_1")
	_, _, err = Compile(testSource, "compute_80")
	wantError(t, err, "no machine code")
}

func TestSearchOrder(t *testing.T) {
	first, second := t.TempDir(), t.TempDir()
	twelve, thirteen := filepath.Join(first, "libnvrtc.so.12"), filepath.Join(second, "libnvrtc.so.13")
	check(t, os.WriteFile(twelve, nil, 0o600))
	check(t, os.WriteFile(thirteen, nil, 0o600))
	useDriver(t, "")
	want := []string{twelve, thirteen, "libnvrtc.so.13", "libnvrtc.so.12"}
	if got := nvrtcCandidates([]string{first, second}); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	loadedDriver.Store(&driver{version: 12080})
	if got := nvrtcCandidates([]string{second, first}); !slices.Equal(got, []string{twelve, "libnvrtc.so.12"}) {
		t.Errorf("with a driver for CUDA 12: got %q", got)
	}
}

func TestMissingNVRTCSaysWhatToInstall(t *testing.T) {
	t.Setenv("AITER_GO_NVRTC", "")
	_, err := findNVRTC([]string{"libabsent.so.13", "libm.so.6"})
	wantError(t, err, "libabsent.so.13", "libm.so.6 has no nvrtc", "pip install nvidia-cuda-nvrtc", "AITER_GO_NVRTC")
}

func TestNamedNVRTCWins(t *testing.T) {
	working := needNVRTC(t)
	t.Setenv("AITER_GO_NVRTC", "libabsent.so.13")
	_, err := findNVRTC([]string{working})
	wantError(t, err, "AITER_GO_NVRTC", "libabsent.so.13")
}

func TestACardNewerThanTheCompilerGetsItsFamilysCode(t *testing.T) {
	needNVRTC(t)
	compiler := *must(loadNVRTC())(t)
	if got := compiler.target(Limits{Major: 8, Minor: 9}); got != "sm_89" {
		t.Errorf("NVRTC %s compiles for %s on sm_89", compiler.version(), got)
	}
	compiler.archs = append(compiler.archs[:0:0], 80, 86, 87, 89, 90, 100, 101, 120) // NVRTC 12.8's
	for capability, want := range map[int]string{
		86: "sm_86", 90: "sm_90a", 101: "sm_101", 103: "sm_100", 110: "sm_110", 120: "sm_120", 121: "sm_120",
	} {
		if got := compiler.target(Limits{Major: capability / 10, Minor: capability % 10}); got != want {
			t.Errorf("sm_%d: got %s, want %s", capability, got, want)
		}
	}
}
