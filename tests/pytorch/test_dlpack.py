"""Other libraries' arrays come in through DLPack, and torch tensors come back."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import aiter_go
import calls
from calls import BY_NAME

OUR_HEADER = Path(__file__).parents[2] / "pyext" / "dlpack.h"


def assert_like_torch(convert, device):
    for name in ("quantize", "quantize_nvfp4_given", "afp4wfp4", "e8m0_shuffle", "shuffle_weight", "awq_gemm"):
        tensors = BY_NAME[name].tensors(device)
        tensors = {key: t.half() if t.dtype == torch.bfloat16 else t for key, t in tensors.items()}
        got = BY_NAME[name]({key: convert(tensor.cpu().numpy()) for key, tensor in tensors.items()})
        assert all(result.device.type == device for result in got)
        calls.assert_same(got, BY_NAME[name](tensors))


def read_only(array):
    array.flags.writeable = False
    return array


def backwards(array):
    return array[::-1].copy()[::-1]


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, read_only, backwards])
def test_numpy(convert):
    assert_like_torch(convert, "cpu")


@pytest.mark.cuda
def test_cupy():
    cupy = pytest.importorskip("cupy")
    assert_like_torch(cupy.asarray, "cuda")
    assert_like_torch(lambda array: cupy.asarray(array[::-1].copy())[::-1], "cuda")


def test_jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or it takes most of the GPU
    jax = pytest.importorskip("jax")
    try:
        place = jax.devices(device)[0]
    except RuntimeError as error:
        pytest.skip(str(error))
    assert_like_torch(lambda array: jax.device_put(array, place), device)


@pytest.mark.parametrize("dtype", ["O", "U4", "datetime64[s]", ">f4", "f8"])
def test_an_array_of_an_unusable_type_is_named(dtype):
    with pytest.raises(TypeError, match=r"^x .*expected"):
        aiter_go.quantize(np.zeros((2, 32), dtype))


def test_an_output_must_be_a_torch_tensor():
    call = BY_NAME["gemm_a4w4_asm"]
    with pytest.raises(TypeError, match="out is of type ndarray, expected a torch tensor"):
        call(call.tensors("cpu") | {"out": np.zeros((5, calls.N), np.float32)})


@pytest.mark.skipif(not (OUR_HEADER.exists() and shutil.which("cc")), reason="needs the sources and a C compiler")
def test_our_declarations_match_the_header_that_torch_ships(tmp_path):
    fields = {
        "DLDevice": "device_type device_id",
        "DLDataType": "code bits lanes",
        "DLTensor": "data device ndim dtype shape strides byte_offset",
        "DLManagedTensorVersioned": "version deleter dl_tensor",
        "DLPackExchangeAPI": "header.version.major managed_tensor_allocator dltensor_from_py_object_no_sync"
        " current_work_stream",
    }
    layout = [f"sizeof({struct})" for struct in fields]
    layout += [f"offsetof({struct}, {field})" for struct, names in fields.items() for field in names.split()]
    ours = re.findall(r"\b(DL_\w+) =", OUR_HEADER.read_text())
    theirs = "DLPACK_MAJOR_VERSION kDLCPU kDLCUDA kDLMetal kDLROCM kDLOneAPI kDLInt kDLUInt kDLFloat kDLBfloat"
    theirs += " kDLComplex kDLBool kDLFloat8_e4m3fn kDLFloat8_e4m3fnuz kDLFloat8_e5m2 kDLFloat8_e5m2fnuz"
    theirs += " kDLFloat8_e8m0fnu kDLFloat4_e2m1fn"

    def values(header, constants):
        prints = "".join(f'printf("%d\\n", (int){value});' for value in layout + constants)
        source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{header}"\nint main(void) {{{prints}}}'
        subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "values"], input=source, text=True, check=True)
        return subprocess.check_output(tmp_path / "values").split()

    assert values(OUR_HEADER, ours) == values(Path(torch.__file__).parent / "include/ATen/dlpack.h", theirs.split())
