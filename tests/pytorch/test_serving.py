"""What a long-running server needs: streams, threads, CUDA graphs, and memory that neither leaks nor runs out badly."""

import gc
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import aiter_go
import calls
import reference as ref
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4
from calls import BY_NAME, CALLS


def long_ones(device):
    """Weights [64, 8192] of ones: so few and so long that a GPU splits K."""
    return (torch.full((64, size), byte, dtype=torch.uint8, device=device) for size, byte in [(4096, 0x22), (256, 127)])


@pytest.mark.cuda
def test_work_waits_its_turn_on_the_current_stream():
    real = [call.tensors("cuda") for call in CALLS]
    want = [call.on_copies(tensors) for call, tensors in zip(CALLS, real, strict=True)]
    late = [{name: torch.zeros_like(tensor) for name, tensor in tensors.items()} for tensors in real]
    torch.cuda.synchronize()
    got = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for call, source, tensors in zip(CALLS, real, late, strict=True):
            torch.cuda._sleep(20_000_000)  # 10 ms, in which a kernel on another stream would read the zeros
            for name, tensor in tensors.items():
                tensor.copy_(source[name])
            got.append(call(tensors))
    torch.cuda.synchronize()
    for got_one, want_one in zip(got, want, strict=True):
        calls.assert_same(got_one, want_one)


@pytest.mark.cuda
def test_every_function_can_be_captured():
    """A capture fails if anything synchronises, and misses what is launched on another stream."""
    static, fresh = ([call.tensors("cuda") for call in CALLS] for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [call(tensors) for call, tensors in zip(CALLS, static, strict=True)]
    for tensors, source in zip(static, fresh, strict=True):
        for name, tensor in tensors.items():
            tensor.copy_(source[name])
    graph.replay()
    for call, tensors, got_one in zip(CALLS, fresh, got, strict=True):
        calls.assert_same(got_one, call(tensors))


@pytest.mark.cuda
def test_replays_beside_eager_calls_on_another_stream():
    w, scales = long_ones("cuda")
    x, threes = (torch.full((1, 8192), value, dtype=torch.bfloat16, device="cuda") for value in (1, 3))
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        y = gemm_a16wfp4(x, w, scales)
    torch.cuda.synchronize()
    replayed, beside = [], []
    for step in range(100):
        x.fill_(1 + step % 2)
        graph.replay()
        replayed.append(y.clone())
        with torch.cuda.stream(side):
            beside.append(gemm_a16wfp4(threes, w, scales))
    torch.cuda.synchronize()
    assert torch.cat(replayed).tolist() == 50 * [[8192] * 64, [16384] * 64]
    assert torch.cat(beside).tolist() == 100 * [[24576] * 64]


def test_threads_share_no_scratch(device):
    w, scales = long_ones(device)

    def serve(value):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            # Leading axes that do not merge take scratch on every back end.
            x = torch.full((2, 3, 8192), value, dtype=torch.bfloat16, device=device)[:, :2]
            return torch.stack([gemm_a16wfp4(x, w, scales) for _ in range(50)]).float().unique().tolist()

    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, [1, 2, 3, 4])) == [[8192], [16384], [24576], [32768]]


@pytest.mark.cuda
def test_a_thread_that_has_never_used_cuda():
    call = BY_NAME["gemm_a4w4_asm"]
    tensors = call.tensors("cuda")
    want = call.on_copies(tensors)
    with ThreadPoolExecutor(1) as pool:
        calls.assert_same(pool.submit(call, tensors).result(), want)


@pytest.mark.cuda
def test_inputs_on_another_device_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = BY_NAME["a16wfp4"]
    tensors = call.tensors("cuda:1")
    got = call(tensors)
    assert (got[0].device.index, torch.cuda.current_device()) == (1, 0)
    calls.assert_same(got, call({name: tensor.cpu() for name, tensor in tensors.items()}))


@pytest.mark.parametrize("wanted", ["result", "scratch"])
def test_running_out_of_memory_raises_torchs_error_and_the_next_call_works(device, wanted):
    """Either is a petabyte."""
    rows, n, k = ((2, 2**29), 2**19, 32) if wanted == "result" else ((2, 2**18), 16, 2**30)
    x = torch.ones(2, 1, 1, dtype=torch.bfloat16, device=device).expand(*rows, k)
    byte = torch.ones(1, 1, dtype=torch.uint8, device=device)
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match="memory"):
        aiter_go.weight_only_gemm(x, byte.expand(n, k // 2), byte.expand(n, k // 32))
    x = torch.ones(1, 8192, dtype=torch.bfloat16, device=device)
    assert gemm_a16wfp4(x, *long_ones(device)).tolist() == [[8192] * 64]


@pytest.mark.parametrize("count", [20_000, pytest.param(1_000_000, marks=pytest.mark.huge)])
def test_memory_stays_flat(device, count):
    w, scales = ref.random_mxfp4(16, 32, device)
    x = torch.ones(2, 3, 32, dtype=torch.bfloat16, device=device)[:, :2]  # takes scratch

    def usage_after(count):
        for step in range(count):
            gemm_a16wfp4(x, w, scales)
            if step % 100 == 0:
                with pytest.raises(ValueError):
                    gemm_a16wfp4(x, w, scales[1:])
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        exact = [sys.getrefcount(x), sys.getrefcount(w), torch.cuda.memory_allocated() if device == "cuda" else 0]
        return resident, sys.getallocatedblocks(), exact

    before, after = usage_after(20_000), usage_after(count)
    assert after[0] - before[0] < 16 << 20  # Go's heap breathes by a few megabytes
    assert after[1] - before[1] < 1000
    assert after[2] == before[2]
