"""aiter's mixture of experts, its routers and its shuffles."""

import math

import pytest
import torch

import aiter_go
import reference as ref
import stacks
from aiter_go import Activation, ActivationType, QuantType
from aiter_go.fused_moe import GateMode, fused_moe, fused_topk, moe_sorting
from aiter_go.ops import shuffle

E, H, INNER, M, T = 4, 256, 128, 9, 2


class Layer:
    def __init__(self, device="cpu", layout="shuffled"):
        self.up = stacks.random_stack("mxfp4", E, 2 * INNER, H, device, torch.float32, bias=True)
        self.down = stacks.random_stack("mxfp4", E, H, INNER, device, torch.float32, bias=True)
        self.x, (self.ids, self.weights) = (
            ref.random_floats(M, H, device=device),
            stacks.random_routing(M, E, T, device),
        )
        self.args = {"hidden_states": self.x, "topk_weight": self.weights, "topk_ids": self.ids}
        self.args |= {"quant_type": QuantType.per_1x32}
        for number, stack in enumerate((self.up, self.down), 1):
            q, scale = stack.plain.q.view(torch.float4_e2m1fn_x2), stack.plain.scale.flatten(0, 1)
            if layout == "interleave":
                self.args["gate_mode"] = GateMode.INTERLEAVE
                q, scale = (
                    shuffle.shuffle_weight_a16w4(q, 16, number == 1),
                    shuffle.shuffle_scale_a16w4(scale, E, number == 1),
                )
            else:
                q, scale = shuffle.shuffle_weight(q) if layout == "shuffled" else q, aiter_go.e8m0_shuffle(scale)
            self.args |= {f"w{number}": q, f"w{number}_scale": scale, f"bias{number}": stack.plain.bias}

    def __call__(self, **options):
        return fused_moe(**self.args | options)

    def expected(self, activation, quantize, weigh_input=False, ids=None):
        ids = self.ids if ids is None else ids
        return stacks.experts(self.x, self.up, self.down, ids, self.weights, activation, quantize, weigh_input)


@pytest.mark.parametrize("layout", ["plain", "shuffled", "interleave"])
@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, Activation()),
        (
            {"activation": ActivationType.Gelu, "swiglu_limit": 1.0, "doweight_stage1": True},
            Activation("gelu", limit=1),
        ),
        ({"activation": ActivationType.Swiglu}, Activation("clamped_swiglu")),
    ],
    ids=["silu", "gelu", "swiglu"],
)
def test_which_activations_are_quantized(layout, options, activation, device):
    layer, quantize = Layer(device, layout), layout != "interleave" and activation.function != "clamped_swiglu"
    stacks.assert_within(layer(**options), layer.expected(activation, quantize, "doweight_stage1" in options))


@pytest.mark.parametrize("layout", ["shuffled", "interleave"])
def test_situv2(layout, device):
    layer = Layer(device, layout)
    gate, up = stacks.grouped(layer.x, layer.up, layer.ids)[0].chunk(2, -1)
    hidden = 2 * (gate / 2).tanh() * gate.sigmoid() * 3 * (up / 3).tanh()
    want = (stacks.grouped(hidden, layer.down, layer.ids)[0] * layer.weights[..., None]).sum(1)
    got = layer(activation=ActivationType.Situv2, beta=2.0, linear_beta=3.0)
    torch.testing.assert_close(got.double(), want, rtol=0, atol=want.abs().max().item() / 64)
    with pytest.raises(ValueError, match="needs beta and linear_beta"):
        layer(activation=ActivationType.Situv2)


def test_a_mask_and_a_number_of_tokens(device):
    layer, held = Layer(device), torch.tensor([0, 2, 3, 5], device=device)
    mask = torch.zeros(7, dtype=torch.int32, device=device).index_fill(0, held, 1)
    ids, own = held[layer.ids].int(), layer.ids.clone()
    ids[0, 0], ids[1, 1], own[0, 0], own[1, 1], own[6:] = 1, 6, -1, -1, -1
    got = layer(topk_ids=ids, expert_mask=mask, num_local_tokens=mask.new_tensor([6]))
    stacks.assert_within(got, layer.expected(Activation(), True, ids=own))


def test_packed_hidden_states_and_another_dtype():
    layer = Layer()
    q, scale = aiter_go.quantize(layer.x, rounding="rceil")
    ref.assert_same(layer(hidden_states=q, a1_scale=scale, dtype=torch.float16), layer().half())


def test_options_that_are_ignored_or_refused():
    layer = Layer()
    ignored = ["a2_scale", "block_size_M", "moe_sorting_dispatch_policy", "hidden_pad", "intermediate_pad", "splitk"]
    ref.assert_same(layer(**dict.fromkeys(ignored, 2)), layer())
    refused = dict.fromkeys(["shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale", "stage2_scatter"], layer.x)
    refused |= {
        "shared_expert_id": 3,
        "quant_type": QuantType.No,
        "gate_mode": GateMode.GATE_ONLY,
        "activation": ActivationType.No,
    }
    for option, value in refused.items():
        with pytest.raises(NotImplementedError, match="aiter_go does not support"):
            layer(**{option: value})
    for name in [
        "hidden_states",
        "w1",
        "w2",
        "w1_scale",
        "w2_scale",
        "bias1",
        "bias2",
        "topk_weight",
        "num_local_tokens",
    ]:
        for value in ("no tensor", torch.zeros(3, dtype=torch.int16)):
            with pytest.raises(TypeError, match=rf"^{name} "):
                layer(**{name: value})


def test_routing_and_experts_compile_to_one_graph():
    layer, logits = Layer(layout="interleave"), torch.randn(M, E)

    def block(logits):
        weights, ids = fused_topk(layer.x, logits, T, True)
        return layer(topk_weight=weights, topk_ids=ids), *moe_sorting(ids, weights, E, H, torch.bfloat16)

    for got, want in zip(torch.compile(block, fullgraph=True, backend="aot_eager")(logits), block(logits), strict=True):
        ref.assert_same(got, want)


@pytest.mark.parametrize("gate_up", [False, True])
def test_the_a16w4_shuffles(gate_up, device):
    q, scale = ref.random_mxfp4(3 * 96, 384, device)
    runs = [first + row for run in range(3) for first in (16 * run, 48 + 16 * run) for row in range(16)]
    rows = [96 * expert + row for expert in range(3) for row in (runs if gate_up else range(96))]
    want = ref.shuffle_weight(q[rows].view(3, 96, -1))
    for got in (
        shuffle.shuffle_weight_a16w4(q.view(3, 96, -1), 16, gate_up),
        shuffle.moe_shuffle_weight(q.view(3, 96, -1), 3, True, gate_up),
    ):
        assert got.is_shuffled
        ref.assert_same(got, want)
    ref.assert_same(shuffle.shuffle_scale_a16w4(scale, 3, gate_up), ref.e8m0_shuffle(scale[rows], 127, 32))


def outputs(device, columns=3):
    """Views of wider tensors, as vLLM passes them."""
    return torch.zeros(M, 8, device=device)[:, :columns], torch.zeros(M, 8, dtype=torch.int32, device=device)[:, :3]


def assert_routing(weights, ids, scores, merits, renormalize, factor=1.0):
    for token, row in enumerate(merits):
        best = sorted(range(len(row)), key=row.__getitem__)[-3:]
        total = sum(scores[token][expert] for expert in best) if renormalize else 1
        want = {expert: factor * scores[token][expert] / total for expert in best}
        assert dict(zip(ids[token].tolist(), weights[token].tolist(), strict=True)) == pytest.approx(want, rel=1e-5)


def in_two_best_of_four(row, counted):
    groups = sorted(range(4), key=lambda group: sum(sorted(row[4 * group : 4 * group + 4])[-counted:]))[-2:]
    return [merit if expert // 4 in groups else -math.inf for expert, merit in enumerate(row)]


@pytest.mark.parametrize("renormalize", [False, True])
def test_routers(renormalize, device):
    logits, bias = torch.randn(M, 16).to(device), (torch.randn(16) / 4 - 1).to(device)
    softmax, sigmoid = logits.double().softmax(1).tolist(), logits.double().sigmoid().tolist()
    weights, ids = fused_topk(logits, logits, 3, renormalize)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert_routing(weights, ids, softmax, softmax, renormalize)

    for scores in (softmax, sigmoid):
        aiter_go.grouped_topk(logits, *(got := outputs(device)), 4, 2, renormalize, scores is softmax, 2.5)
        assert_routing(*got, scores, [in_two_best_of_four(row, 1) for row in scores], renormalize, 2.5)
    aiter_go.biased_grouped_topk(logits, bias, *(got := outputs(device)), 4, 2, renormalize, 2.5)
    merits = [in_two_best_of_four(row, 2) for row in (logits.double().sigmoid() + bias).tolist()]
    assert_routing(*got, sigmoid, merits, renormalize, 2.5)


def test_topk_softmax_with_shared_experts(device):
    logits, (weights, ids), places = torch.randn(M, 18).to(device), outputs(device, 5), outputs(device)[1]
    aiter_go.topk_softmax(weights, ids, places, logits, True, 2, "sigmoid")
    softmax = logits[:, :16].double().softmax(1).tolist()
    assert_routing(weights[:, :3], ids, softmax, softmax, True)
    assert torch.allclose(weights[:, 3:], logits[:, 16:].sigmoid())
    assert places.tolist() == [[slot * M + token for slot in range(3)] for token in range(M)]


def test_routers_refuse_what_does_not_fit():
    weights, ids = outputs("cpu")
    with pytest.raises(ValueError, match="expected a divisor of the 16 experts"):
        aiter_go.grouped_topk(torch.zeros(M, 16), weights, ids, 5, 2, True)
    with pytest.raises(TypeError, match="topk_ids is no tensor of"):
        aiter_go.grouped_topk(torch.zeros(M, 16), weights, ids.long(), 4, 2, True)
    with pytest.raises(ValueError, match="at most one for each of 2 experts"):
        fused_topk(weights, torch.zeros(M, 2), 3, True)


@pytest.mark.parametrize(("mask", "tokens"), [(None, None), ([1, 0, 1, 1, 0, 1], 7)])
def test_moe_sorting(mask, tokens, device):
    ids, weights = stacks.random_routing(M, 5, 3, device)
    options = (
        {} if mask is None else {"expert_mask": ids.new_tensor(mask), "num_local_tokens": ids.new_tensor([tokens])}
    )
    entries, their_weights, owners, counts, buffer = moe_sorting(ids, weights, 6, 10, torch.float16, 4, **options)

    want, want_owners = [], []
    for local, expert in enumerate(expert for expert in range(6) if mask is None or mask[expert]):
        want += [
            (slot * 2**24 + token, weights[token, slot].item())
            for token, slot in (ids[:tokens] == expert).nonzero().tolist()
        ]
        want += [(3 * 2**24 + M, 0.0)] * (-len(want) % 4)
        want_owners += [local] * (len(want) // 4 - len(want_owners))
    assert counts.tolist() == [len(want), tokens or M]
    want += [(3 * 2**24 + M, 0.0)] * (M * 3 + 6 * 4 - 3 - len(want))
    assert list(zip(entries.tolist(), their_weights.tolist(), strict=True)) == want
    assert owners.tolist() == want_owners + [-1] * (12 - len(want_owners))
    assert {entries.dtype, owners.dtype, counts.dtype} == {torch.int32}
    ref.assert_same(buffer, torch.zeros(M, 10, dtype=torch.float16))
