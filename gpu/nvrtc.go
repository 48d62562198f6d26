package gpu

/*
#include <stdint.h>
#include <stdlib.h>

// The part of NVRTC's ABI that we use. The int results are nvrtcResult.
typedef struct {
	int (*version)(int *major, int *minor);
	int (*arch_count)(int *count);
	int (*archs)(int *archs);
	const char *(*error_text)(int status);
	int (*create)(uintptr_t *program, char *text, char *name, int header_count, char **headers, char **header_names);
	int (*destroy)(uintptr_t *program);
	int (*compile)(uintptr_t program, int option_count, char **options);
	int (*log_size)(uintptr_t program, size_t *size);
	int (*log)(uintptr_t program, char *log);
	int (*cubin_size)(uintptr_t program, size_t *size);
	int (*cubin)(uintptr_t program, char *cubin);
} nvrtc_api;

// The caller frees log and cubin.
typedef struct {
	char *log, *cubin;
	size_t cubin_size;
} nvrtc_output;

static int nvrtc_version(const nvrtc_api *api, int *major, int *minor) { return api->version(major, minor); }
static int nvrtc_arch_count(const nvrtc_api *api, int *count) { return api->arch_count(count); }
static int nvrtc_archs(const nvrtc_api *api, int *archs) { return api->archs(archs); }
static const char *nvrtc_error_text(const nvrtc_api *api, int status) { return api->error_text(status); }

static int nvrtc_compile(const nvrtc_api *api, char *text, char *name, int header_count, char **headers,
		char **header_names, int option_count, char **options, nvrtc_output *out) {
	enum { OUT_OF_MEMORY = 1 };
	uintptr_t program;
	size_t log_size;
	int status = api->create(&program, text, name, header_count, headers, header_names);
	if (status) return status;
	status = api->compile(program, option_count, options);
	if (!api->log_size(program, &log_size) && (out->log = calloc(log_size + 1, 1))) api->log(program, out->log);
	if (!status) status = api->cubin_size(program, &out->cubin_size);
	if (!status) status = (out->cubin = malloc(out->cubin_size + 1)) ? api->cubin(program, out->cubin) : OUT_OF_MEMORY;
	api->destroy(&program);
	return status;
}
*/
import "C"

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"unsafe"
)

// Source is one CUDA translation unit.
type Source struct {
	Name    string // the file name in diagnostics
	Text    string
	Headers map[string]string // by the name that #include gives
	Options []string
}

// Compile returns the machine code of src for an architecture such as "sm_90a", and the compiler's log. It needs no
// GPU or driver, uses no cache, and may be called in parallel.
func Compile(src Source, arch string) (cubin []byte, log string, err error) {
	compiler, err := loadNVRTC()
	if err != nil {
		return nil, "", err
	}
	return compiler.compile(src, arch)
}

// SetLibraryDirs names the folders that are searched for NVRTC before the system's. The file that AITER_GO_NVRTC names
// wins over both. Once NVRTC is loaded, neither matters.
func SetLibraryDirs(dirs []string) {
	nvrtcState.Lock()
	defer nvrtcState.Unlock()
	nvrtcState.dirs = slices.Clone(dirs)
}

// NVRTC loads the compiler and returns its version and file.
func NVRTC() (version, path string, err error) {
	compiler, err := loadNVRTC()
	if err != nil {
		return "", "", err
	}
	return compiler.version(), compiler.path, nil
}

type nvrtc struct {
	api          *C.nvrtc_api
	major, minor int
	archs        []C.int // the compute capabilities that it knows, as 10 * major + minor
	path         string
	fileBytes    int64
}

var nvrtcState struct {
	sync.Mutex
	dirs   []string
	loaded *nvrtc
}

// loadNVRTC does not remember a failure, so that SetLibraryDirs can mend it.
func loadNVRTC() (*nvrtc, error) {
	nvrtcState.Lock()
	defer nvrtcState.Unlock()
	var err error
	if nvrtcState.loaded == nil {
		nvrtcState.loaded, err = findNVRTC(nvrtcCandidates(nvrtcState.dirs))
	}
	return nvrtcState.loaded, err
}

func findNVRTC(candidates []string) (*nvrtc, error) {
	if file := getenv("AITER_GO_NVRTC"); file != "" {
		compiler, err := openNVRTC(file)
		if err != nil {
			return nil, fmt.Errorf("AITER_GO_NVRTC must name a libnvrtc.so of CUDA 12 or 13: %w", err)
		}
		return compiler, nil
	}
	var problems []string
	for _, file := range candidates {
		compiler, err := openNVRTC(file)
		if err == nil {
			return compiler, nil
		}
		problems = append(problems, err.Error())
	}
	return nil, fmt.Errorf("cannot load NVRTC, the CUDA compiler (%s): install a CUDA build of torch, or "+
		"`pip install nvidia-cuda-nvrtc` (nvidia-cuda-nvrtc-cu12 for CUDA 12), or set AITER_GO_NVRTC to a libnvrtc.so",
		strings.Join(problems, "; "))
}

// nvrtcCandidates lists the files to try, best first. A bare name is looked up by the system.
func nvrtcCandidates(dirs []string) []string {
	names := []string{"libnvrtc.so.13", "libnvrtc.so.12"}
	if d := loadedDriver.Load(); d != nil && d.version < 13000 {
		names = names[1:] // a driver cannot load the code of a later major version
	}
	var files []string
	for _, dir := range dirs {
		for _, name := range names {
			file := filepath.Join(dir, name)
			if _, err := os.Stat(file); err == nil {
				files = append(files, file)
			}
		}
	}
	return append(files, names...)
}

func openNVRTC(file string) (*nvrtc, error) {
	lib, err := openLibrary(file)
	if err != nil {
		return nil, err
	}
	api := new(C.nvrtc_api)
	err = lib.bind(symbols{
		"nvrtcVersion":              &api.version,
		"nvrtcGetNumSupportedArchs": &api.arch_count,
		"nvrtcGetSupportedArchs":    &api.archs,
		"nvrtcGetErrorString":       &api.error_text,
		"nvrtcCreateProgram":        &api.create,
		"nvrtcDestroyProgram":       &api.destroy,
		"nvrtcCompileProgram":       &api.compile,
		"nvrtcGetProgramLogSize":    &api.log_size,
		"nvrtcGetProgramLog":        &api.log,
		"nvrtcGetCUBINSize":         &api.cubin_size,
		"nvrtcGetCUBIN":             &api.cubin,
	})
	if err != nil {
		return nil, err
	}
	var major, minor C.int
	if C.nvrtc_version(api, &major, &minor) != 0 || major < 12 {
		return nil, fmt.Errorf("%s is NVRTC %d.%d, which is too old", file, major, minor)
	}
	n := &nvrtc{api: api, major: int(major), minor: int(minor), path: fileOf(api.version)}
	var count C.int
	C.nvrtc_arch_count(api, &count) // these two fail only for a null pointer
	n.archs = make([]C.int, count)
	C.nvrtc_archs(api, unsafe.SliceData(n.archs))
	if info, err := os.Stat(n.path); err == nil {
		n.fileBytes = info.Size()
	}
	// NVRTC opens its builtins by bare name, which finds them outside the system's folders only if they are loaded
	// already. If they are not beside it, NVRTC searches for itself and says so when it fails.
	_, _ = openLibrary(filepath.Join(filepath.Dir(n.path), "libnvrtc-builtins.so."+n.version()))
	return n, nil
}

func (n *nvrtc) version() string { return fmt.Sprintf("%d.%d", n.major, n.minor) }

// target is the card's own architecture or, if that is newer than the compiler, the first of its major version, whose
// code it runs. The nearest one would not do: before sm_103 comes sm_101, which is a Jetson's.
func (n *nvrtc) target(card Limits) string {
	knows := func(minor int) bool { return slices.Contains(n.archs, C.int(10*card.Major+minor)) }
	if !knows(card.Minor) && knows(0) {
		card.Minor = 0
	}
	return card.Arch()
}

// identity holds all that the compiler adds to a result. The file's size tells patch releases apart.
func (n *nvrtc) identity() string { return fmt.Sprint(n.version(), " ", n.fileBytes, n.options()) }

func (n *nvrtc) options() []string {
	options := []string{"-std=c++17"}
	if n.major > 12 || n.minor >= 4 {
		options = append(options, "--minimal")
	}
	if n.major > 12 || n.minor >= 9 {
		options = append(options, "--no-cache") // NVRTC's own cache would start the driver and duplicate ours
	}
	return options
}

func (n *nvrtc) compile(src Source, arch string) (cubin []byte, log string, err error) {
	var texts cStrings
	defer texts.free()
	headerNames := slices.Sorted(maps.Keys(src.Headers))
	headers := make([]string, len(headerNames))
	for i, name := range headerNames {
		headers[i] = src.Headers[name]
	}
	options := slices.Concat(n.options(), []string{"--gpu-architecture=" + arch}, src.Options)

	var out C.nvrtc_output
	status := C.nvrtc_compile(n.api, texts.one(src.Text), texts.one(src.Name),
		C.int(len(headers)), texts.list(headers), texts.list(headerNames),
		C.int(len(options)), texts.list(options), &out)
	defer C.free(unsafe.Pointer(out.log))
	defer C.free(unsafe.Pointer(out.cubin))

	log = C.GoString(out.log)
	if status != 0 {
		return nil, log, fmt.Errorf("NVRTC %s cannot compile %s for %s: %s\n%s",
			n.version(), src.Name, arch, C.GoString(C.nvrtc_error_text(n.api, status)), log)
	}
	if out.cubin_size == 0 {
		return nil, log, fmt.Errorf("NVRTC made no machine code of %s for %s", src.Name, arch)
	}
	return C.GoBytes(unsafe.Pointer(out.cubin), C.int(out.cubin_size)), log, nil
}

// cStrings owns the C copies of strings for one call.
type cStrings []*C.char

func (c *cStrings) one(text string) *C.char {
	*c = append(*c, C.CString(text))
	return (*c)[len(*c)-1]
}

func (c *cStrings) list(texts []string) **C.char {
	var list []*C.char
	for _, text := range texts {
		list = append(list, c.one(text))
	}
	return unsafe.SliceData(list)
}

func (c *cStrings) free() {
	for _, text := range *c {
		C.free(unsafe.Pointer(text))
	}
}
