"""Times weight-only products on the CPU beside ggml's MXFP4 and Q4_0, whose weights are repacked.

    python examples/against_ggml.py llama.cpp/build/bin [--instruction-set avx2] [M,N,K ...]

The folder holds libggml-base.so and libggml-cpu.so of a build with -DBUILD_SHARED_LIBS=ON. The method is that of
`python -m aiter_go bench --device cpu`, but ggml gets float32 activations, which are its own.
"""

import argparse
import ctypes
import math
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import partial
from pathlib import Path

import torch

from aiter_go import _native
from aiter_go._bench import products, sets, timing

F32, TYPES = 0, {"mxfp4": 39, "q4_0": 2}
OPS = ("mxfp4-int8", "nvfp4-int8", "awq-int8", "mxfp4")
CPU = torch.device("cpu")


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Ggml:
    def __init__(self, folder):
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, torch.get_num_threads())
        self.buffers = []

    def call(self, name, *arguments, returns=c_void_p):
        function = getattr(self.library, f"ggml_{name}")
        function.restype = returns
        result = function(*(c_int64(value) if type(value) is int else value for value in arguments))
        return c_void_p(result) if returns is c_void_p else result

    def layouts(self):
        """The buffer types that repack weights, by name."""
        registry = self.call("backend_cpu_reg")
        address = self.call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
        listing = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)
        for kind in listing(self.call("backend_reg_dev_get", registry, 0)):
            if not kind:
                return
            yield self.call("backend_buft_name", c_void_p(kind), returns=c_char_p).decode(), c_void_p(kind)

    def allocate(self, context, layout):
        self.buffers.append(self.call("backend_alloc_ctx_tensors_from_buft", context, layout))

    def free(self):
        while self.buffers:
            self.call("backend_buffer_free", self.buffers.pop())

    def side(self, x, weight, kind, layout):
        """A call for each cold copy of the weights."""
        (n, k), dense, x = weight.shape, weight.float(), x.float()
        packed = torch.empty(n * self.call("row_size", kind, k, returns=c_size_t), dtype=torch.uint8)
        self.call("quantize_chunk", kind, dense.data_ptr(), packed.data_ptr(), 0, n, k, None)
        copies = min(math.ceil(timing.cold_bytes(CPU) / len(packed)), timing.MAX_CALLS)
        held, work = (self.call("init", InitParams(copies << 14, None, True)) for _ in range(2))
        weights = [self.call("new_tensor_2d", held, kind, k, n) for _ in range(copies)]
        inputs = self.call("new_tensor_2d", work, F32, k, len(x))
        results = [self.call("mul_mat", work, w, inputs) for w in weights]
        self.allocate(held, layout)
        self.allocate(work, self.call("backend_cpu_buffer_type"))
        self.call("backend_tensor_set", inputs, x.data_ptr(), 0, x.nbytes)
        calls = []
        for w, result in zip(weights, results, strict=True):
            self.call("backend_tensor_set", w, packed.data_ptr(), 0, len(packed))
            graph = self.call("new_graph_custom", work, 8, c_bool(False))
            self.call("build_forward_expand", graph, result)
            calls.append(partial(self.call, "backend_graph_compute", self.backend, graph, returns=c_int))
            self.call("backend_tensor_memset", result, 0, 0, 4 * len(x) * n)  # so that no call meets new pages
        calls[0]()
        got, want = torch.empty(len(x), n), x[:1] @ dense.T
        self.call("backend_tensor_get", results[0], got.data_ptr(), 0, got.nbytes)
        if not (got[:1] - want).norm() < 0.2 * want.norm():
            raise SystemExit("ggml's result is wrong")
        return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("shapes", nargs="*", type=sets.parse_integers, default=[sets.CPU_DECODE, *sets.CPU_BATCHES])
    parser.add_argument("--instruction-set", default="")
    parser.add_argument("--without-amx", action="store_true", help="leave out ggml's AMX kernels")
    args = parser.parse_intermixed_args()
    _native.force_instruction_set(args.instruction_set)
    ggml = Ggml(args.folder)
    for m, n, k in args.shapes:
        x, weight = (torch.randn(rows, k, dtype=torch.bfloat16) for rows in (m, n))
        layers = {op: products.Layer(op, n, k, CPU, "bf16") for op in OPS}
        sides = {op: layer.operation.bind(x, layer.copies) for op, layer in layers.items()}
        for layout_name, layout in ggml.layouts():
            for name, kind in TYPES.items():
                if layout_name != "AMX" or (name == "q4_0" and not args.without_amx):
                    sides[f"ggml {name} {layout_name}"] = ggml.side(x, weight, kind, layout)
        times = timing.compare(list(sides.values()), CPU)
        print(f"{m},{n},{k}:", "; ".join(f"{name} {t.microseconds:.0f}" for name, t in zip(sides, times, strict=True)))
        ggml.free()


if __name__ == "__main__":
    main()
