"""`grouped_gemm` and `fused_experts` against float64."""

import math
from dataclasses import dataclass

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation, ExpertWeights
from stacks import assert_within, random_routing, random_stack

BF16, F16, F32 = ref.FLOATS
SILU = Activation()
FORMATS = ("mxfp4", "nvfp4", "awq")


@dataclass
class Layer:
    up: stacks.Stack
    down: stacks.Stack
    activation: Activation
    hidden: int
    dtype: torch.dtype

    def tokens(self, m, top=2):
        device = self.up.plain.q.device
        x = ref.random_floats(m, self.hidden, device=device, dtype=self.dtype)
        return x, *random_routing(m, len(self.up), top, device)

    def __call__(self, x, ids, weights, **options):
        up, down = self.up.weights, self.down.weights
        return aiter_go.fused_experts(x, up, down, ids, weights, activation=self.activation, **options)

    def expected(self, x, ids, weights, quantize_activations=False, weigh_input=False):
        return stacks.experts(x, self.up, self.down, ids, weights, self.activation, quantize_activations, weigh_input)

    def check(self, x, ids, weights, **options):
        got = self(x, ids, weights, **options)
        assert got.dtype == x.dtype
        assert_within(got, self.expected(x, ids, weights, **options), ids)


def make(layout, device, *, count=4, hidden=256, inner=128, dtype=BF16, activation=SILU, bias=False, **options):
    gated = activation.function not in ("none", "relu2")
    options = {"dtype": options.pop("scales", dtype), "bias": bias, **options}
    up = random_stack(layout, count, inner * (1 + gated), hidden, device, two_globals=gated, **options)
    return Layer(up, random_stack(layout, count, hidden, inner, device, **options), activation, hidden, dtype)


def check_grouped(x, stack, ids, weights=None, activation=stacks.NO_ACTIVATION, quantize=False):
    got = aiter_go.grouped_gemm(x, stack.weights, ids, weights, activation=activation, quantize_activations=quantize)
    assert got.dtype == x.dtype
    assert_within(got, stacks.grouped(x, stack, ids, weights, activation, quantize), ids)


@pytest.mark.parametrize("m", [1, 19, 200])
@pytest.mark.parametrize("layout", stacks.LAYOUTS)
def test_one_product_for_each_slot(layout, m, device):
    stack, (ids, weights) = random_stack(layout, 5, 192, 256, device), random_routing(m, 5, 3, device)
    check_grouped(ref.random_floats(m, 256, device=device), stack, ids)
    check_grouped(ref.random_floats(m, 3, 256, device=device), stack, ids, weights)


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [(layout, dtype) for layout in stacks.LAYOUTS for dtype in (BF16, F16)] + [("mxfp4", F32), ("nvfp4_shuffled", F32)],
    ids=str,
)
def test_a_layer_with_biases(layout, dtype, device):
    layer = make(layout, device, dtype=dtype, bias=True)
    for m in (1, 13):
        layer.check(*layer.tokens(m))


@pytest.mark.parametrize("group", [32, 64, 128, 256])
def test_awq_with_fp16_scales_under_bf16(group, device):
    layer = make("awq", device, inner=256, scales=F16, group=group)
    layer.check(*layer.tokens(9))


@pytest.mark.parametrize("pairing", ["halves", "runs16", "alternate"])
@pytest.mark.parametrize("layout", ["mxfp4", "nvfp4_shuffled", "awq"])
def test_pairings(layout, pairing, device):
    stack = random_stack(layout, 3, 288, 128, device, bias=True, two_globals=True)
    for m in (1, 70):
        x, (ids, _) = ref.random_floats(m, 128, device=device), random_routing(m, 3, 2, device)
        check_grouped(x, stack, ids, activation=Activation("silu", pairing))


@pytest.mark.parametrize(
    "activation",
    [
        Activation("silu", limit=1.5),
        Activation("gelu"),
        Activation("gelu_tanh"),
        Activation("clamped_swiglu", "alternate"),
        Activation("clamped_swiglu", "runs16", limit=2.0, alpha=1.25),
        Activation("relu2"),
        Activation("none"),
    ],
    ids=lambda activation: "-".join(map(str, activation)),
)
def test_activations(activation, device):
    layer = make("mxfp4", device, activation=activation, bias=True)
    x, ids, weights = layer.tokens(11)
    check_grouped(3 * x, layer.up, ids, activation=activation)
    layer.check(3 * x, ids, weights)


def test_two_global_scales_without_an_activation(device):
    stack = random_stack("nvfp4", 3, 128, 128, device, two_globals=True)
    x, (ids, _) = ref.random_floats(7, 128, device=device), random_routing(7, 3, 2, device)
    check_grouped(x, stack, ids)


@pytest.mark.parametrize(
    ("layout", "hidden", "inner"),
    [
        ("mxfp4", 2, 2),
        ("mxfp4", 70, 34),
        ("mxfp4", 2880, 96),
        ("mxfp4_shuffled", 96, 2880),
        ("mxfp4_shuffled", 160, 32),
        ("nvfp4", 16, 48),
        ("nvfp4", 1040, 80),
        ("nvfp4_shuffled", 96, 160),
        ("awq", 8, 24),
        ("awq", 2880, 64),
        ("awq", 200, 1160),
    ],
)
def test_sizes_that_fill_no_tile(layout, hidden, inner, device):
    layer = make(layout, device, count=3, hidden=hidden, inner=inner, bias=True)
    for m in (1, 21):
        layer.check(*layer.tokens(m))


@pytest.mark.parametrize(("layout", "n"), [("mxfp4_shuffled", 48), ("mxfp4_shuffled", 176), ("mxfp4", 38), ("awq", 40)])
def test_experts_and_up_rows_that_start_within_a_tile(layout, n, device):
    stack = random_stack(layout, 3, n, 512, device, bias=True)
    for m in (1, 23):
        x, (ids, _) = ref.random_floats(m, 512, device=device), random_routing(m, 3, 3, device)
        check_grouped(x, stack, ids, activation=SILU)
        if layout != "awq":
            check_grouped(x, stack, ids, quantize=True)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 16, 128, 1024])
def test_a_layer_of_gpt_oss(m):
    activation = Activation("clamped_swiglu", "alternate")
    layer = make("mxfp4", "cuda", count=6, hidden=2880, inner=2880, activation=activation, bias=True)
    x, ids, weights = layer.tokens(m, 4)
    check_grouped(x, layer.up, ids, activation=activation)
    layer.check(x, ids, weights)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 128, 4100])
@pytest.mark.parametrize("layout", ["mxfp4_shuffled", "nvfp4", "awq"])
def test_many_experts_and_tokens(layout, m):
    layer = make(layout, "cuda", count=130, hidden=1024, inner=384)
    layer.check(*layer.tokens(m, 8))


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("layout", ["mxfp4", "mxfp4_shuffled"])
def test_quantized_activations(layout, m, device):
    layer = make(layout, device, hidden=512, bias=True)
    x, ids, weights = layer.tokens(m)
    check_grouped(x, layer.up, ids, activation=SILU, quantize=True)
    layer.check(x, ids, weights, quantize_activations=True)


@pytest.mark.parametrize("layout", ["mxfp4", "nvfp4"])
def test_weights_on_the_input(layout, device):
    layer = make(layout, device, bias=True)
    layer.check(*layer.tokens(13), weigh_input=True)


@pytest.mark.parametrize("layout", FORMATS)
def test_all_tokens_on_one_expert(layout, device):
    layer = make(layout, device, hidden=128, inner=64)
    x, ids, weights = layer.tokens(3000 if device == "cuda" else 400)
    layer.check(x, torch.full_like(ids, 2), weights)


def test_more_experts_than_tokens(device):
    layer = make("mxfp4", device, count=1100, hidden=64, inner=32)
    layer.check(*layer.tokens(5, 9))


def test_no_tokens(device):
    layer = make("mxfp4", device)
    x, ids, weights = layer.tokens(0)
    assert layer(x, ids, weights).shape == (0, 256)
    assert aiter_go.grouped_gemm(x, layer.up.weights, ids, activation="silu").shape == (0, 2, 128)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_out_of_range_add_nothing(dtype, device):
    layer = make("mxfp4", device, bias=True)
    x, ids, weights = layer.tokens(13)
    ids, limits = ids.to(dtype), torch.iinfo(dtype)
    ids[:5, 0] = torch.tensor([-1, 4, limits.max, limits.min, 2**32 + 1 if dtype == torch.int64 else 2**16 + 1])
    ids[12] = -1
    weights[:5, 0], weights[12], x[12] = math.nan, math.inf, math.nan
    layer.check(x, ids, weights)
    layer.check(x, ids, weights, weigh_input=True)
    assert not layer(x, torch.full_like(ids, 4), weights).any()

    each = ref.random_floats(13, 2, 256, device=device)
    each[:5, 0] = math.nan
    check_grouped(each, layer.up, ids, weights)


def test_nan_stays_with_its_token_and_its_expert(device):
    layer = make("mxfp4", device)
    x, ids, weights = layer.tokens(13)
    clean, spoilt = layer(x, ids, weights), (ids == 1).any(1)
    x[5, 7], spoilt[5] = math.nan, True
    layer.up.weights.scale[1] = 255
    got = layer(x, ids, weights)
    assert got[spoilt].isnan().all()
    ref.assert_same(got[~spoilt], clean[~spoilt])


@pytest.mark.parametrize("kind", ["expert_map", "expert_mask"])
def test_experts_that_are_held_elsewhere(kind, device):
    layer, local = make("mxfp4", device, bias=True), torch.full((70,), -1, dtype=torch.int32, device=device)
    local[[1, 31, 33, 68] if kind == "expert_mask" else [33, 68, 1, 31]] = torch.arange(4).int().to(device)
    x, _, weights = layer.tokens(13, 4)
    ids = torch.tensor([1, 31, 33, 68, 0, 2, 69, 70, -1])[torch.randint(9, (13, 4))].int().to(device)
    own = torch.where((ids >= 0) & (ids < 70), local[ids.clamp(0, 69)], -1)
    option = {kind: local if kind == "expert_map" else (local >= 0).int()}
    assert_within(layer(x, ids, weights, **option), layer.expected(x, own, weights), own)
    assert_within(aiter_go.grouped_gemm(x, layer.up.weights, ids, **option), stacks.grouped(x, layer.up, own), own)


def test_only_the_first_tokens(device):
    layer = make("mxfp4", device, bias=True)
    for count in (-1, 0, 6, 13, 99):
        x, ids, weights = layer.tokens(13)
        rest = torch.arange(13, device=device) >= count
        x[rest], weights[rest] = math.nan, math.nan
        got = layer(x, ids, weights, num_tokens=torch.tensor([count], dtype=torch.int32, device=device))
        assert_within(got, layer.expected(x, ids.masked_fill(rest[:, None], -1), weights))


def test_leading_axes_and_routing_weights_of_16_bits(device):
    layer = make("mxfp4", device)
    x, ids, weights = (t.unflatten(0, (3, 4)) for t in layer.tokens(12))
    for dtype in (BF16, F16):
        layer.check(x, ids.long(), weights.to(dtype))


@pytest.mark.parametrize("strides", ["offset", "misaligned", "row_gaps", "column_major"])
@pytest.mark.parametrize("layout", ["nvfp4", "awq"])
def test_any_strides(layout, strides, device):
    layer = make(layout, device, bias=True)
    for stack in (layer.up, layer.down):
        stack.weights = ExpertWeights(*(t if t is None else ref.strided(t, strides) for t in stack.weights[:5]))
    layer.check(*(ref.strided(t, strides) for t in layer.tokens(13)))


@pytest.mark.parametrize("layout", FORMATS)
def test_the_same_call_gives_the_same_bits(layout, device):
    layer = make(layout, device, count=8)
    tokens, threads = layer.tokens(1000 if device == "cuda" else 50, 6), torch.get_num_threads()
    first = layer(*tokens)
    try:
        for count in (1, 2, 3, 5):
            torch.set_num_threads(count)
            ref.assert_same(layer(*tokens), first)
    finally:
        torch.set_num_threads(threads)


def test_compiled_with_any_number_of_tokens(device):
    layer = make("nvfp4", device, bias=True)

    def both(x, ids, weights):
        return layer(x, ids, weights), aiter_go.grouped_gemm(x, layer.up.weights, ids, activation="gelu")

    compiled = torch.compile(
        both, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for m in (13, 5):
        tokens = layer.tokens(m)
        for got, want in zip(compiled(*tokens), both(*tokens), strict=True):
            ref.assert_same(got, want)


@pytest.mark.cuda
@pytest.mark.parametrize("m", [1, 13, 200])
@pytest.mark.parametrize("layout", FORMATS)
def test_a_cuda_graph_follows_the_routing(layout, m):
    layer = make(layout, "cuda", bias=True)
    x, ids, weights = layer.tokens(m)
    count = torch.tensor([m], dtype=torch.int32, device="cuda")
    layer(x, ids, weights, num_tokens=count)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layer(x, ids, weights, num_tokens=count)
    for only, tokens in [(None, m), (3, m), (-1, m), (None, m // 2), (None, m)]:
        for old, new in zip((x, ids, weights), layer.tokens(m), strict=True):
            old.copy_(new)
        if only is not None:
            ids.fill_(only)
        count.fill_(tokens)
        graph.replay()
        own = ids.masked_fill(torch.arange(m, device="cuda")[:, None] >= tokens, -1)
        assert_within(got, layer.expected(x, own, weights), own)


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.parametrize("layout", ["mxfp4", "nvfp4_shuffled", "awq"])
def test_weights_of_more_than_2_to_the_32_bytes(layout):
    """All but the last two experts are zeros."""
    few, count = random_stack(layout, 2, 2048, 2048, "cuda"), 2**32 // (2048 * 1024) + 2

    def extend(t):
        whole = t.new_zeros(count, *t.shape[1:])
        whole[-2:] = t
        return whole

    many = ExpertWeights(*(t if t is None else extend(t) for t in few.weights[:5]), few.weights.shuffled)
    x, (ids, _) = ref.random_floats(19, 2048, device="cuda"), random_routing(19, 2, 2, "cuda")
    assert_within(aiter_go.grouped_gemm(x, many, ids + count - 2), stacks.grouped(x, few, ids), ids)


@pytest.mark.cuda
@pytest.mark.huge
def test_activations_of_more_than_2_to_the_31_elements():
    layer = make("mxfp4", "cuda", hidden=4096, inner=64)
    x, ids, weights = (t.repeat(2**31 // (4096 * 64) + 1, 1) for t in layer.tokens(64))
    got, expected = layer(x, ids, weights), layer.expected(x[:64], ids[:64], weights[:64])
    for first in (0, len(x) // 128 * 64, len(x) - 64):
        assert_within(got[first : first + 64], expected, ids[:64])


def _change(name, **fields):
    return lambda args: args.update({name: args[name]._replace(**fields)})


def _set(**values):
    return lambda args: args.update(values)


def _ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (_set(x=torch.zeros(3, 32)), r"up.q of shape \[4, 64, 32\] has K = 64, expected K = 32 from x"),
        (_set(activation="relu2"), "down.q of shape .* has K = 32, expected K = 64 from up.q"),
        (_set(activation="swish"), 'activation is "swish", expected "none", "silu"'),
        (_set(activation=torch.relu), "activation is of type builtin_function_or_method, expected an Activation"),
        (_set(activation=Activation(pairing="odd")), 'pairing is "odd"'),
        (_set(activation=Activation(limit=0)), "limit is 0, expected a positive number"),
        (_set(activation=Activation(limit=math.nan)), "limit is NaN"),
        (_set(activation=Activation("relu2", limit=3)), "limit is 3, expected None"),
        (_set(topk_ids=torch.zeros(3, 2)), "topk_ids has dtype float32, expected int32 or int64"),
        (_set(topk_ids=_ints(2, 2), topk_weights=torch.ones(2, 2)), r"topk_ids has shape \[2, 2\], expected \[3, 2\]"),
        (_set(topk_weights=torch.ones(3, 1)), r"topk_weights has shape \[3, 1\], expected \[3, 2\]"),
        (_set(topk_weights=None), "topk_weights is None"),
        (_set(expert_map=_ints(4), expert_mask=_ints(4)), "expert_map and expert_mask are both given"),
        (_set(expert_mask=torch.ones(4).bool()), "expert_mask has dtype bool, expected int32"),
        (_set(expert_map=_ints(0)), "expected an entry for each global expert"),
        (_set(num_tokens=_ints(2)), "num_tokens has shape .2., expected one element"),
        (_set(num_tokens=2), "num_tokens is of type int, expected a tensor"),
        (_set(up=(1, 2)), "up is of type tuple, expected ExpertWeights"),
        (_change("up", q=None), "up.q is None"),
        (_change("up", shuffled=True), "down.shuffled is False, expected True"),
        (_change("up", bias=torch.zeros(64)), r"up.bias has shape \[64\], expected \[4, 64\]"),
        (_change("up", global_scale=torch.ones(3)), r"up.global_scale has shape \[3\], expected \[4\], or \[4, 2\]"),
        (_change("down", global_scale=torch.ones(4, 2)), r"down.global_scale has shape \[4, 2\], expected \[4\]"),
        (_change("down", scale=torch.zeros(4, 64, 2).byte()), r"down.scale has shape \[4, 64, 2\]"),
        (_change("down", scale=torch.zeros(4, 64, 2).to(torch.float8_e4m3fn)), "down.q has 4 experts in nvfp4"),
    ],
)
def test_bad_arguments(spoil, message):
    layer = make("mxfp4", "cpu", hidden=64, inner=32)
    args = dict(zip(("x", "topk_ids", "topk_weights"), layer.tokens(3), strict=True))
    args |= {"up": layer.up.weights, "down": layer.down.weights}
    spoil(args)
    with pytest.raises((TypeError, ValueError), match=message):
        aiter_go.fused_experts(**args)


@pytest.mark.parametrize("layout", ["nvfp4", "awq"])
def test_only_mxfp4_takes_quantized_activations(layout):
    layer = make(layout, "cpu")
    with pytest.raises(ValueError, match=f"quantize_activations needs mxfp4 weights, and up.q is {layout}"):
        layer(*layer.tokens(3), quantize_activations=True)
