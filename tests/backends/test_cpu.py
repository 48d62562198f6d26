"""What only the CPU back end has: instruction sets, threads, the GIL and Ctrl-C."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiter_go
import products
import reference as ref
import stacks
from aiter_go import _native


@pytest.fixture(params=["amx", "avx512-bf16", "avx512", "avx2", "portable"])
def instruction_set(request):
    if request.param not in _native.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    _native.force_instruction_set(request.param)
    yield
    _native.force_instruction_set("")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@products.each()
def test_every_instruction_set_multiplies(instruction_set, product):
    for m in (1, 3, 35):
        arguments, x64, w64 = product.random(m, 48, 1120, "cpu", kind="heavy")
        ref.assert_product(product.function(*arguments), x64, w64)


@pytest.mark.parametrize("dtype", ref.FLOATS, ids=str)
def test_every_instruction_set_quantizes(instruction_set, dtype):
    x = ref.random_floats(5, 1090, device="cpu", dtype=dtype, kind="heavy")
    q, scale = aiter_go.quantize(x)
    want_q, want_scale = ref.quantize_mxfp4(x)
    ref.assert_same(q, want_q)
    ref.assert_same(scale, want_scale)
    ref.assert_same(aiter_go.dequantize(q, scale, dtype), ref.decode_mxfp4(q, scale).to(dtype))


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("layout", ["mxfp4_shuffled", "nvfp4", "awq"])
def test_batch_invariant_experts_give_a_token_the_same_bits_in_any_batch(instruction_set, layout, precision):
    hidden, inner = 4096, 64
    up, down = (stacks.random_stack(layout, 3, *shape, "cpu").weights for shape in ((2 * inner, hidden), (128, inner)))
    x = ref.random_floats(24, hidden, device="cpu", dtype=torch.bfloat16, kind="heavy")
    ids, _ = stacks.random_routing(len(x), 3, 2, "cpu")

    def run(rows):
        gated = aiter_go.grouped_gemm(x[rows], up, ids[rows], activation=aiter_go.Activation(), precision=precision)
        return aiter_go.grouped_gemm(gated, down, ids[rows], precision=precision)

    with aiter_go.batch_invariant():
        whole = run(slice(None))
        for rows in (*(slice(i, i + 1) for i in range(4)), slice(4, 7), slice(7, 15)):
            ref.assert_same(run(rows), whole[rows])


def test_an_unknown_instruction_set_is_refused():
    with pytest.raises((ValueError, RuntimeError), match=r"sse.*portable"):
        _native.force_instruction_set("sse")


@pytest.mark.parametrize("k", [32, 64, 96, 256, 512, 1024])
def test_float32_results_of_short_heavy_tailed_sums(instruction_set, k):
    """The bound shrinks with K faster than rounding errors do, and no 16-bit rounding hides them here."""
    arguments, x64, w64 = products.BY_NAME["mxfp4"].random(200, 256, k, "cpu", torch.float32, "heavy")
    ref.assert_product(aiter_go.weight_only_gemm(*arguments), x64, w64)


@pytest.mark.parametrize("name", ["a16wfp4", "nvfp4", "awq"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 4112, 1024), (100, 528, 1024)])
def test_threads_change_no_bit(set_threads, name, m, n, k):
    product = products.BY_NAME[name]
    arguments, _, _ = product.random(m, n, k, "cpu")
    set_threads(1)
    want = product.function(*arguments)
    for threads in (2, 3, 8):
        set_threads(threads)
        ref.assert_same(product.function(*arguments), want)


def test_many_callers_share_torchs_workers(set_threads):
    """Each caller gets a team of its own from OpenMP, and alternates between torch's operators and ours."""
    set_threads(2)
    product = products.BY_NAME["mxfp4_shuffled"]
    (x, *weights), _, _ = product.random(20, 1024, 1024, "cpu")

    def serve(rows):
        torch.ones(2**17).neg_()
        return product.function(x[:rows], *weights)

    wanted = {rows: serve(rows) for rows in (1, 20)}
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(serve, [1, 20] * 6):
            ref.assert_same(got, wanted[len(got)])


def test_flushing_subnormals_in_torch_changes_nothing():
    if "avx2" not in _native.instruction_sets():
        pytest.skip("only on x86")
    q, scale = torch.full((4, 16), 0x22, dtype=torch.uint8), torch.zeros((4, 1), dtype=torch.uint8)
    tiny = torch.full((4, 32), 2.0**-127)
    torch.set_flush_denormal(True)
    try:
        got = aiter_go.dequantize(q, scale, torch.float32)
        still_flushing = (tiny[0, 0] * 1.5).view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)
    ref.assert_same(got, tiny)
    assert still_flushing


def endless_product():
    """Hours of work in little memory, since all rows of the weights are the same one."""
    n, k = 2**24, 2**22
    q, scale = (torch.full((1, cols), 0x7F, dtype=torch.uint8).expand(n, -1) for cols in (k // 2, k // 32))
    return torch.ones(1, k, dtype=torch.bfloat16), q, scale


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_call_while_other_threads_run(instruction_set, set_threads, threads):
    """The timer needs the GIL to send its signal. Without either, this test never ends."""
    set_threads(threads)
    x, q, scale = endless_product()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            aiter_go.weight_only_gemm(x, q, scale)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert aiter_go.weight_only_gemm(x[:, :64], q[:2, :32], scale[:2, :2]).tolist() == [[0, 0]]
