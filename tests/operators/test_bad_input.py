"""Bad input gets a TypeError or ValueError that names the argument, before anything is written."""

import re
import warnings

import pytest
import torch

import aiter_go
import calls
import reference as ref
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4
from calls import BY_NAME, K, N

OPTIONAL = {"topk_weights", "bias", "global_scale", "x2", "res1", *calls.OUTPUTS}
DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.complex64, torch.float64),
    *(torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fn, torch.float8_e5m2, *ref.FLOATS),
]


def refused(error, name):
    return pytest.raises(error, match=rf"\b{name}\b.*expected|expected.*\b{name}\b")


@calls.each()
def test_each_argument_is_named_and_nothing_is_written(device, call):
    tensors = call.tensors(device)
    before, want = [tensor.clone() for tensor in tensors.values()], call.on_copies(tensors)
    for name, tensor in tensors.items():
        wrong = [
            (TypeError, torch.zeros(tensor.shape, dtype=torch.float64, device=device)),
            (TypeError, torch.zeros(2, 2, dtype=torch.uint8).to_sparse()),
            (TypeError, "text"),
            (TypeError, [1, 2]),
        ]
        if device == "cpu":  # a GPU would really reserve the gigabytes of the result
            wrong.append((ValueError, tensor.flatten()[:1].expand(2**31, *tensor.shape[1:])))
        if call.function in (aiter_go.shuffle_weight, aiter_go.unshuffle_weight):
            del wrong[0]  # they move bytes of any dtype
        if len(tensors) > 1:
            wrong += [(ValueError, tensor.to(other)) for other in {"meta", "cpu"} - {device}]
        if set(tensors) - {name, "global_scale"}:
            wrong.append((ValueError, tensor[..., : tensor.shape[-1] // 2]))
        if name not in OPTIONAL and call.name not in ("e8m0_shuffle", "shuffle_scale"):
            wrong.append((TypeError, None))
        for error, value in wrong:
            with refused(error, name):
                call(tensors | {name: value})
    calls.assert_same(list(tensors.values()), before)
    calls.assert_same(call(tensors), want)


def spoiled(tensor, others):
    """A tensor that differs in one way. It may well still be a good argument."""
    axis = ref.pick(range(max(tensor.dim(), 1)))
    size = tensor.shape[axis] if tensor.dim() else 1
    shape = [*tensor.shape[:axis], ref.pick([0, 1, size // 2, size + 1, 2 * size]), *tensor.shape[axis + 1 :]]
    memory = ref.bits(tensor).flatten() if tensor.numel() else ref.bits(tensor).new_zeros(1)

    def reshaped(shape):
        return memory[torch.arange(torch.Size(shape).numel()) % len(memory)].view(shape).view(tensor.dtype)

    def retyped(dtype):
        return torch.zeros(*tensor.shape, dtype.itemsize, dtype=torch.uint8).view(dtype).squeeze(-1)

    def overlaid(other):
        storage = other.untyped_storage()
        fits = storage.nbytes() >= tensor.numel() * tensor.element_size()
        return torch.empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape) if fits else tensor

    return ref.pick(
        [
            lambda: retyped(ref.pick(DTYPES)),
            lambda: reshaped(shape),
            lambda: reshaped(tensor.shape[:axis]),
            lambda: reshaped([*tensor.shape[:axis], ref.pick([1, 2]), *tensor.shape[axis:]]),
            lambda: reshaped(tensor.shape[::-1]),
            lambda: reshaped([tensor.numel()]),
            lambda: ref.strided(tensor, ref.pick(ref.LAYOUTS)),
            lambda: reshaped([*tensor.shape[:axis], 1, *tensor.shape[axis + 1 :]][: tensor.dim()]).expand(tensor.shape),
            lambda: overlaid(ref.pick(others)),
        ]
    )()


def outcome(call, tensors):
    try:
        return call(tensors)
    except (TypeError, ValueError) as error:
        return error


@calls.each()
def test_spoiled_arguments_give_the_right_result_or_a_clear_error(call, trial):
    """The checks are the same for every device. Meta tensors must meet them too."""
    good = call.tensors("cpu")
    for _ in range(12):
        tensors = {name: tensor.clone() for name, tensor in good.items()}
        for _ in range(ref.pick([1, 1, 2])):
            name = ref.pick(call.parameters)
            tensors[name] = spoiled(tensors[name], list(tensors.values()))
        packed = {name: ref.strided(tensor, "contiguous") for name, tensor in tensors.items()}
        before = {name: ref.strided(tensor, "contiguous") for name, tensor in tensors.items()}
        meta = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}
        got, want, traced = outcome(call, tensors), outcome(call, packed), outcome(call, meta)
        if isinstance(got, Exception):
            assert re.search(rf"\b({'|'.join(call.parameters)})\b", str(got)) and "expected" in str(got)
            assert repr(got) == repr(want) == repr(traced) or (call.output and "overlap" in str(got))
        else:
            assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in traced]
            for got_one, want_one in zip(got, want, strict=True):
                if got_one.dtype in ref.FLOATS:  # bytes of another type need not sum exactly
                    scale = want_one.nan_to_num(0, 0, 0).abs().max().item() if want_one.numel() else 0
                    torch.testing.assert_close(got_one, want_one, rtol=0, atol=scale / 64, equal_nan=True)
                else:
                    ref.assert_same(got_one, want_one)
        for name, tensor in tensors.items():
            if name != call.output or isinstance(got, Exception):
                assert torch.equal(ref.bits(tensor), ref.bits(before[name]))


@pytest.mark.parametrize(
    ("call", "option", "value", "error"),
    [
        ("quantize", "rounding", "nearest", ValueError),
        ("quantize", "rounding", 2, TypeError),
        ("dequantize", "dtype", torch.float64, TypeError),
        ("dequantize", "dtype", "bf16", TypeError),
        ("quantize_nvfp4", "global_scale", 0.0, ValueError),
        ("quantize_nvfp4", "global_scale", float("nan"), ValueError),
        ("quantize_awq", "group_size", 0, ValueError),
        ("quantize_awq", "group_size", -1, ValueError),
        ("quantize_awq", "group_size", 100, ValueError),
        ("quantize_awq", "group_size", 2**70, ValueError),
        ("quantize_awq", "group_size", 32.0, TypeError),
        ("e8m0_unshuffle", "rows", -1, ValueError),
        ("shuffle_weight", "layout", 16, TypeError),
        ("shuffle_weight", "layout", (0, 16), ValueError),
        ("gemm_a4w4", "dtype", torch.int32, TypeError),
        ("gemm_a4w4", "alpha", "1", TypeError),
        ("gemm_a4w4", "beta", torch.ones(2), TypeError),
        ("gemm_a4w4", "precision", "fast", ValueError),
        ("rms", "x1_epsilon", None, TypeError),
        ("act_mul", "activation", "relu", ValueError),
    ],
)
def test_bad_options_are_named(call, option, value, error):
    with refused(error, option):
        BY_NAME[call](BY_NAME[call].tensors("cpu"), **{option: value})


@calls.each(lambda call: call.output)
def test_an_output_may_overlap_neither_an_input_nor_itself(device, call):
    tensors = call.tensors(device)
    out = tensors[call.output]
    with refused(ValueError, call.output):
        call(tensors | {call.output: out[:1].expand(out.shape)})
    for name in set(call.parameters) - {call.output}:
        size, out_size = (t.numel() * t.element_size() for t in (tensors[name], out))
        memory = torch.zeros(size + out_size, dtype=torch.uint8, device=device)
        views = {
            name: memory[:size].view(tensors[name].dtype).view(tensors[name].shape),
            call.output: memory[size - 4 : -4].view(out.dtype).view(out.shape),
        }
        with pytest.raises(ValueError, match=f"{call.output} overlaps {name} "):
            call(tensors | views)
        assert not memory.any()


def test_disjoint_views_of_one_buffer_are_accepted(device):
    call = BY_NAME["a16wfp4"]
    tensors = call.tensors(device)
    buffer = torch.cat([tensors["x"], torch.zeros(5, N, dtype=torch.bfloat16, device=device)], 1)
    call(tensors | {"x": buffer[:, :K]}, y=buffer[:, K:])
    ref.assert_same(buffer, torch.cat([tensors["x"], *call(tensors)], 1))


@pytest.mark.parametrize("atomic_add", [False, True])
def test_an_output_whose_leading_axes_do_not_merge(device, atomic_add):
    x, w, scales = BY_NAME["a16wfp4"].tensors(device, 6).values()
    y = ref.Guarded(calls.integers(2, 3, N).to(device), "row_gaps")
    want = gemm_a16wfp4(x, w, scales, atomic_add, y=y.tensor.reshape(6, N))
    gemm_a16wfp4(x.view(2, 3, K), w, scales, atomic_add, y=y.tensor)
    ref.assert_same(y.tensor, want.view(2, 3, N))
    y.assert_intact()


@calls.each(lambda call: "gemv" not in call.name and "unshuffle" not in call.name)
def test_no_rows(device, call):
    meta = call(call.tensors("meta", 0))
    assert [t.shape for t in call(call.tensors(device, 0))] == [t.shape for t in meta]


@pytest.mark.parametrize(("n", "k"), [(0, 64), (16, 0), (0, 0)])
def test_no_columns_and_empty_sums(device, n, k):
    x, w, bias = (calls.integers(*shape).to(device) for shape in [(3, k), (n, k), (n,)])
    want = bias.expand(3, n)
    (xq, xs), (wq, ws) = aiter_go.quantize(x, shuffle=True), aiter_go.quantize(w)
    shuffled = aiter_go.shuffle_weight(wq), xs, aiter_go.e8m0_shuffle(ws)
    assert torch.equal(aiter_go.gemm_a4w4(xq, *shuffled, bias, beta=1.0), want)
    assert torch.equal(gemm_a16wfp4(x, wq, ws), torch.zeros_like(want))
    assert torch.equal(aiter_go.weight_only_gemm(x, wq, ws, bias=bias), want)
    assert torch.equal(aiter_go.awq_gemm(x, *aiter_go.quantize_awq(w, 32), bias=bias), want)
    q, scale, global_scale = aiter_go.quantize_nvfp4(w)
    assert global_scale.item() == 1
    assert torch.equal(aiter_go.weight_only_gemm(x, q, scale, global_scale=global_scale, bias=bias), want)
    b, sfb, _ = aiter_go.quantize_nvfp4(x)
    out = aiter_go.nvfp4_gemv(q[..., None], b[..., None], scale[..., None], sfb[..., None])
    assert torch.equal(out, torch.zeros(n, 1, 1, dtype=torch.float16, device=device))


def test_too_many_rows_in_all():
    with pytest.raises(ValueError, match=r"x has shape .* fewer than 2\^31 rows"):
        aiter_go.quantize(torch.zeros(1).expand(2**20, 2**20, 2**20))


def test_a_tensor_whose_memory_was_taken_away(device):
    x = torch.ones(4, 32, device=device)
    x.untyped_storage().resize_(0)  # as FSDP does to parameters between uses
    with pytest.raises(ValueError, match=r"x has shape .* no memory"):
        aiter_go.quantize(x)


def test_a_device_that_is_not_served(monkeypatch):
    with torch._subclasses.FakeTensorMode():
        with pytest.raises(ValueError, match="x is on device mps, which aiter_go does not support"):
            aiter_go.quantize(torch.empty(4, 32, device="mps"))
        x = torch.empty(4, 32, device="cuda:0")
        monkeypatch.setattr(torch.version, "hip", "7.0")
        with pytest.raises(ValueError, match="x is on device ROCm, which aiter_go does not support"):
            aiter_go.quantize(x)


def test_an_ignored_bias_is_not_looked_at_and_warned_of_once():
    call = BY_NAME["gemm_a4w4"]
    tensors = call.tensors("cpu")
    want = call(tensors | {"bias": None})
    aiter_go._api._warn_of_ignored_bias.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for bias in ["text", torch.empty(3, device="meta", dtype=torch.int8), torch.empty(5, N), tensors["bias"]]:
            calls.assert_same(call(tensors | {"bias": bias}, beta=0), want)
        assert not caught
        for _ in range(2):
            calls.assert_same(call(tensors | {"bias": torch.ones(N)}, beta=0), want)
    assert ["beta=1.0" in str(warning.message) for warning in caught] == [True]
