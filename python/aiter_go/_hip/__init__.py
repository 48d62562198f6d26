"""Lets torch's extension builder compile HIP sources with nvcc. include/ has HIP's names over CUDA's."""

import contextlib
import functools
import inspect
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from aiter_go._imports import when_imported

_BUILDER = "torch.utils.cpp_extension"
_INCLUDE = Path(__file__).with_name("include")
_SEE = "See 'Inline HIP' in docs/compatibility.md."

_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*|/\*(?s:.*?)(?:\*/|\Z)')
_HIP = re.compile(r"\bhip/|::hip::|\bhip[A-Z]|__hip_|amdgcn|--offload-arch")
_AMD_ONLY = re.compile(
    r"""\b__builtin_amdgcn_\w+ | \bllvm\.amdgcn[\w.]+ | \b__ock?m?l_\w+ | \bext_vector_type\b | \b__hip_fp8\w+_fnuz\b
    | \b__(?:ballot|any|all)(?=\s*\()
    | \b(?:asm|__asm__)[\w\s]{0,20}\(\s*"\s*(?P<instruction>(?:[sv]|ds|buffer|global|flat)_\w+)""",
    re.VERBOSE,
)
_AMD_HEADER = re.compile(r'#\s*include\s*[<"]((?:hip|roc(?:blas|prim|wmma)|ck/|ck_tile/)[\w./-]*)[>"]')
_CROSSES_HALVES = re.compile(r"\b__shfl(?:_up|_down)?(?=\s*\()")

# clang's flags for the target, for tuning and for warnings. nvcc's own -fmad, -ftz and -maxrregcount stay.
_CLANG_FLAG = re.compile(r"--(offload|amdgpu|rocm|hip|gpu-max)|-(f(?!mad|tz)|m(?!axrreg)|W(?!error$)|Rpass|Ofast)")
_AMD_MACRO = re.compile(r"-D(__HIP_PLATFORM_|USE_ROCM\b)")
_CLANG_PREFIXES = ("-mllvm", "-Xclang", "-Xarch_device", "--offload-arch")


def install() -> None:
    """Adapts torch's builder once it is imported: that is slow, and reads variables which a script may yet set."""
    if not torch.version.hip:
        when_imported(_BUILDER, _adapt)


def _adapt(builder: Any) -> None:
    """Wraps the function behind `load_inline` and `load`, which a script may have imported by name already."""
    build = getattr(builder, "_jit_compile", None)
    if build is None or hasattr(build, "takes_hip"):
        return

    @functools.wraps(build)
    def build_hip(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(build).bind(*args, **kwargs).arguments
        code = "\n".join(Path(source).read_text("utf-8", "replace") for source in arguments["sources"])
        code = _STRING_OR_COMMENT.sub(r"\1 ", code)
        if not _HIP.search(" ".join([code, *(arguments["extra_cuda_cflags"] or ())])):
            return build(*args, **kwargs)
        _require_portable(code)
        _require_nvcc(builder.CUDA_HOME)
        with _without_absent_compilers():
            return build(**arguments | _for_nvcc(arguments))

    build_hip.takes_hip = True  # type: ignore[attr-defined]
    builder._jit_compile = build_hip


def _require_portable(code: str) -> None:
    """Also refuses what stands under `#if`: compiled without it, a kernel may well run and do nothing."""
    found = [match["instruction"] or match[0] for match in _AMD_ONLY.finditer(code)]
    found += [
        header
        for header in _AMD_HEADER.findall(code)
        if ("/" in header or header.startswith(("hipblas", "rocblas"))) and not (_INCLUDE / header).exists()
    ]
    if found:
        names = ", ".join(list(dict.fromkeys(found))[:8])
        raise NotImplementedError(
            f"this HIP source uses intrinsics or headers that only AMD's compiler has: {names}. "
            f"aiter_go compiles portable HIP, with nvcc. {_SEE}"
        )
    if shuffle := _CROSSES_HALVES.search(code):
        warnings.warn(
            f"this HIP source calls {shuffle[0]}, which spans 32 lanes here and 64 on a gfx950: "
            f"its results are right only if it does not count on 64. {_SEE}",
            stacklevel=4,
        )


def _require_nvcc(cuda_home: str | None) -> None:
    if not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        raise RuntimeError("aiter_go compiles HIP sources with nvcc for an NVIDIA card, and torch finds no such card")
    if not (os.environ.get("PYTORCH_NVCC") or (cuda_home and Path(cuda_home, "bin", "nvcc").exists())):
        raise RuntimeError(
            f"aiter_go compiles HIP sources with nvcc, and there is none in {cuda_home or 'PATH or CUDA_HOME'}: "
            f"install the toolkit of CUDA {torch.version.cuda}, and set CUDA_HOME to its folder"
        )


@contextlib.contextmanager
def _without_absent_compilers() -> Iterator[None]:
    """Scripts name the clang++ that comes with ROCm. Where it is missing, torch takes its default."""
    named = {name: os.environ[name] for name in ("CXX", "CC") if os.environ.get(name, "").strip()}
    absent = {name: os.environ.pop(name) for name, command in named.items() if not shutil.which(command.split()[0])}
    try:
        yield
    finally:
        os.environ.update(absent)


def _for_nvcc(arguments: dict[str, Any]) -> dict[str, list[str]]:
    """The builder's arguments that differ. As under ROCm, device code has HIP's names unasked, and can cast bf16."""
    runtime = ["-include", shlex.quote(str(_INCLUDE / "hip" / "hip_runtime.h")), "-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    return {
        "extra_cuda_cflags": [*runtime, *_nvcc_flags(arguments["extra_cuda_cflags"] or [])],
        "extra_cflags": [
            flag
            for flag in arguments["extra_cflags"] or []
            if not (flag.startswith("--offload-arch") or _AMD_MACRO.match(flag))
        ],
        "extra_ldflags": [flag for flag in arguments["extra_ldflags"] or [] if flag != "-lamdhip64"],
        "extra_include_paths": [str(_INCLUDE), *(arguments["extra_include_paths"] or [])],
    }


def _nvcc_flags(flags: list[str]) -> list[str]:
    words = " ".join(flags).split(" ")  # torch joins them for a shell, so one item may hold several
    kept = []
    for before, word in zip(["", *words], words, strict=False):
        for_clang = before in _CLANG_PREFIXES or word in _CLANG_PREFIXES or _CLANG_FLAG.match(word)
        if before in ("-Xcompiler", "-Xptxas") or not (for_clang or _AMD_MACRO.match(word)):
            kept.append(word.replace("__HIP_NO_HALF", "__CUDA_NO_HALF"))
    return kept
