"""HIP sources in torch's load_inline, under the drop-in."""

import ctypes
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension
from torch.utils.cpp_extension import load_inline

import aiter_go

NEEDS_NVCC = pytest.mark.skipif(not Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc").exists(), reason="no nvcc")
INCLUDE = Path(aiter_go.__file__).parent / "_hip" / "include"
RUNTIME = "#include <hip/hip_runtime.h>\n"

KERNELS = r"""
#include <hip/amd_detail/amd_hip_bf16.h>
#include <hip/hip_bfloat16.h>
#include <hip/hip_fp16.h>
#include <hip/hip_fp8.h>
#define TRY(call) if (hipError_t error = call; error != hipSuccess) return error

template <class T, int LANES> __global__ void sum(float* values, int reach) {
  HIP_DYNAMIC_SHARED(float, shared)
  shared[hipThreadIdx_x] = float(T(__builtin_nontemporal_load(values + hipThreadIdx_x)));
  float total = float(__hip_fp8_e4m3(shared[hipThreadIdx_x]));
  for (; reach > 1; reach /= 2) total += __shfl_xor(total, reach);
  values[hipThreadIdx_x] = __half2float(__float2half(total + __shfl_xor_sync(0xffffffffffffffff, total, 1)));
}

extern "C" int run(float* host, int reach) {
  hipStream_t stream;
  hipEvent_t done;
  hipDeviceProp_t card;
  float* values;
  hip_bfloat16 large(256);
  if ((large += hip_bfloat16(1)).data != 0x4380) return -1;  // 257 is a tie
  TRY(hipGetDeviceProperties(&card, 0));
  TRY(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
  TRY(hipEventCreate(&done));
  TRY(hipMalloc(&values, 256));
  TRY(hipMemcpyAsync(values, host, 256, hipMemcpyHostToDevice, stream));
  hipLaunchKernelGGL(HIP_KERNEL_NAME(sum<__hip_bfloat16, 64>), 1, 64, 256, stream, values, 1);
  hipLaunchKernelGGL((sum<hip_bfloat16, 64>), dim3(1), dim3(64), 256, stream, values, reach);
  TRY(hipGetLastError());
  TRY(hipEventRecord(done, stream));
  TRY(hipEventSynchronize(done));
  TRY(hipMemcpy(host, values, 256, hipMemcpyDeviceToHost));
  return hipFree(values);
}
"""


@pytest.fixture(autouse=True)
def unadapted(monkeypatch):
    monkeypatch.setattr(cpp_extension, "_jit_compile", cpp_extension._jit_compile)


@pytest.fixture
def build(as_aiter, tmp_path):
    def build(source, **options):
        return load_inline(tmp_path.name, "", source, build_directory=str(tmp_path), **options)

    return build


@pytest.fixture
def recipe(build, monkeypatch, tmp_path):
    """Returns the ninja file that torch writes, where neither a card nor a toolkit is needed."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch()
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    for step in "verify_ninja_availability", "_run_ninja_build", "_import_module_from_library":
        monkeypatch.setattr(cpp_extension, step, lambda *_, **__: None)

    def recipe(source, **options):
        build(source, **options)
        lines = (tmp_path / "build.ninja").read_text().splitlines()
        return dict(line.split(" = ", 1) for line in lines if " = " in line)

    return recipe


def test_flags_for_clang_are_dropped_and_all_others_kept(recipe, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-clang++")
    dropped = ["--offload-arch=gfx950", "-mllvm", "--enable-post-misched=0", "-mllvm -a=1", "-mcumode", "-ffast-math"]
    kept = ["-std=c++20", "-O3", "-DNAME='a  b'", "-Xcompiler", "-fno-plt", "-fmad=false", "-maxrregcount=64"]
    flags = [*dropped, "-D__HIP_PLATFORM_AMD__", *kept, "-U__HIP_NO_HALF_OPERATORS__"]
    got = recipe(RUNTIME, extra_cuda_cflags=flags, extra_ldflags=["-lamdhip64", "-lm"])
    assert " ".join(["-U__CUDA_NO_BFLOAT16_CONVERSIONS__", *kept, "-U__CUDA_NO_HALF_OPERATORS__"]) in got["cuda_cflags"]
    assert f"-I{INCLUDE}" in got["cflags"] and got["ldflags"].startswith("-shared -lm ")
    assert got["cxx"] == "c++" and os.environ["CXX"] == "no-such-clang++"


def test_a_cuda_source_is_left_alone(recipe):
    flags = recipe("// unlike hipMalloc\nint chipCount;", extra_cuda_cflags=["-Werror=reorder"])["cuda_cflags"]
    assert "-Werror=reorder" in flags and str(INCLUDE) not in flags


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("#ifdef __gfx950__\nc = __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c);\n#endif", "__builtin_amdgcn_mfma_f32"),
        ("typedef float four __attribute__((ext_vector_type(4)));", "ext_vector_type"),
        ('asm volatile(\n"s_waitcnt vmcnt(0)");', "s_waitcnt"),
        ("#include <rocwmma/rocwmma.hpp>", "rocwmma/rocwmma.hpp"),
        ("#include <hip/hip_ext_ocp.h>", "hip/hip_ext_ocp.h"),
        ('puts("//"); mask = __ballot(x);', "__ballot"),
        ("__hip_fp8_e4m3_fnuz* a;", "__hip_fp8_e4m3_fnuz"),
    ],
)
def test_what_only_amd_has_is_named(recipe, code, named):
    with pytest.raises(NotImplementedError, match=f"only AMD's compiler has: {named}"):
        recipe(RUNTIME + code)
    assert str(INCLUDE) in recipe(f"{RUNTIME}/* {code} */")["cuda_cflags"]


def test_shuffles_that_may_count_on_64_lanes_warn(recipe):
    with pytest.warns(UserWarning, match="__shfl_down, which spans 32 lanes") as seen:
        recipe(RUNTIME + "x += __shfl_down(x, 1);")
    assert seen[0].filename == __file__


def test_a_missing_nvcc_or_card_is_named(recipe, monkeypatch, tmp_path):
    (tmp_path / "bin" / "nvcc").unlink()
    with pytest.raises(RuntimeError, match=r"nvcc, and there is none in .*CUDA_HOME"):
        recipe(RUNTIME)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="no such card"):
        recipe(RUNTIME)


def test_the_builder_changes_only_under_the_drop_in(tmp_path):
    program = """
import sys, aiter_go
import torch.utils.cpp_extension as builder
assert builder._jit_compile.__code__.co_filename == builder.__file__
del sys.modules[builder.__name__]
aiter_go.install_as_aiter()
assert builder.__name__ not in sys.modules
from torch.utils.cpp_extension import load_inline
load_inline("refused", "", "__builtin_amdgcn_s_barrier();", build_directory=sys.argv[1])
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert "NotImplementedError: this HIP source" in done.stderr


@pytest.mark.cuda
@NEEDS_NVCC
def test_the_runtime_and_the_kernel_language(build):
    library = build(KERNELS, no_implicit_headers=True, is_python_module=False)
    values = (ctypes.c_float * 64)(*[1] * 32, *[2] * 32)
    assert ctypes.CDLL(library).run(values, 16) == 0
    assert list(values) == [64] * 32 + [128] * 32

    # A failed assertion ruins its process's context.
    program = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).run((ctypes.c_float * 64)(), 32))"
    done = subprocess.run([sys.executable, "-c", f"import torch; {program}", library], capture_output=True, text=True)
    assert "needs AMD's 64 lanes" in done.stderr and done.stdout.strip() != "0"


@pytest.mark.cuda
@NEEDS_NVCC
def test_the_example(as_aiter, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-clang++")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "inline_hip.py"), run_name="__main__")
    assert "is right" in capsys.readouterr().out
