"""Mixtures of experts in transformers models, against transformers' own code on the decoded weights."""

import copy
import pickle
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

transformers = pytest.importorskip("transformers")

from transformers import conversion_mapping, initialization  # noqa: E402
from transformers.core_model_loading import WeightRenaming  # noqa: E402

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402
from aiter_go import _cli  # noqa: E402
from aiter_go._checkpoints.files import Folder  # noqa: E402
from aiter_go._formats import Packed  # noqa: E402
from aiter_go._nn import mixtures  # noqa: E402
from aiter_go._nn import stacked as stacking  # noqa: E402
from aiter_go._nn.experts import Experts  # noqa: E402
from aiter_go._nn.stacked import StackedExperts  # noqa: E402

# What each architecture's checkpoints, and so vLLM, call the first layer of expert 3.
STORED = {
    "mixtral": "block_sparse_moe.experts.3.w1",
    "qwen3_moe": "mlp.experts.3.gate_proj",
    "deepseek_v3": "mlp.experts.3.gate_proj",
    "gpt_oss": "mlp.experts.3.gate_up_proj",
    "llama4_text": "feed_forward.experts.3.gate_proj",
    "nemotron_h": "mixer.experts.3.up_proj",
}
FORMATS = ("mxfp4", "nvfp4", "awq")
WIDE = {"hidden_size": 256, "moe_intermediate_size": 288}  # shuffled, with padded scales


def experts_of(model):
    (found,) = [module for name, module in model.named_modules() if name.endswith(".experts")]
    return found


def quantized(kind="qwen3_moe", format="mxfp4", dtype=torch.float32, options=None, **sizes):
    return aiter_go.quantize_model(tiny.model(kind, dtype, **sizes), format, verbose=False, **options or {})


def with_float_experts(model):
    model = copy.deepcopy(model)
    mixtures.restore_floats(model)
    assert type(experts_of(model)).__module__.startswith("transformers.")
    return model


def routed(model, tokens=9, device="cpu"):
    sizes = experts_of(model).sizes
    weights, ids = torch.rand(tokens, sizes.experts, device=device).topk(2)
    return torch.randn(tokens, sizes.hidden, device=device).to(model.dtype), ids, weights


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", STORED)
def test_quantized_experts_run_fused_and_right(device, kind, format):
    model = tiny.model(kind, torch.float32 if device == "cpu" else torch.bfloat16).to(device)
    before = {name: tensor.clone() for name, tensor in experts_of(model).state_dict().items()}
    experts = experts_of(aiter_go.quantize_model(model, format, verbose=False))
    assert type(experts) is StackedExperts and experts._activation is not None
    decoded = with_float_experts(model)
    for name, tensor in experts_of(decoded).state_dict().items():
        assert tiny.distance(tensor.float(), before[name].float()) < (1e-9 if name.endswith("bias") else 0.13)
    tolerance = 0.03 if device == "cuda" else 3e-3 if format == "awq" else 1e-5
    assert tiny.distance(tiny.logits(model), tiny.logits(decoded)) < tolerance


@pytest.mark.parametrize("format", FORMATS)
def test_wide_experts_in_16_bits(device, format):
    model = quantized(format=format, dtype=torch.bfloat16, **WIDE).to(device)
    assert experts_of(model)._layouts[0].shuffled == (format != "awq")
    x, ids, weights = routed(model, 40, device)
    want = experts_of(with_float_experts(model.half()).float())(x.float(), ids, weights)
    assert tiny.distance(experts_of(model)(x.half(), ids, weights).float(), want) < 0.01
    assert tiny.distance(experts_of(model.bfloat16())(x, ids, weights).float(), want) < 0.01


@pytest.mark.parametrize(("kind", "format"), [*zip(STORED, FORMATS * 2, strict=True)])
def test_loading_floats_and_saving(kind, format, tmp_path, monkeypatch):
    model = tiny.model(kind)
    model.save_pretrained(tmp_path / "floats")
    sizes, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda *args: sizes.append((x := read(*args)).untyped_storage().nbytes()) or x)
    loaded = aiter_go.from_pretrained(tmp_path / "floats", format)
    assert len(sizes) > 16 and max(sizes) <= 64 * 64 * 2  # no stack was read whole, by us or by transformers
    aiter_go.quantize_model(model, format, verbose=False)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    for name, tensor in loaded.state_dict().items():
        if "correction_bias" in name:  # transformers 5.17 widens it only when it loads
            tensor = tensor.to(model.state_dict()[name].dtype)
        ref.assert_same(tensor, model.state_dict()[name])

    addresses = [tensor.data_ptr() for tensor in model.buffers()]
    for name, each in (("loaded", loaded), ("converted", model)):
        aiter_go.save_pretrained(each, tmp_path / name)
        assert any(f"{STORED[kind]}." in key for key in load_file(tmp_path / name / "model.safetensors"))
        again = aiter_go.from_pretrained(tmp_path / name)
        assert type(experts_of(again)) is StackedExperts
        ref.assert_same(tiny.logits(again), tiny.logits(each))
    assert addresses == [tensor.data_ptr() for tensor in model.buffers()]


def test_gpt_oss_is_saved_as_it_was_published(tmp_path):
    model = quantized("gpt_oss", options={"skip": "self_attn"})
    aiter_go.save_pretrained(model, tmp_path)
    published, ours = (load_file(folder / "model.safetensors") for folder in (tiny.CHECKPOINTS / "gpt-oss", tmp_path))
    assert {name: x.shape for name, x in ours.items()} == {name: x.shape for name, x in published.items()}
    ref.assert_same(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(model))


@pytest.mark.parametrize("kind", ["llama4_text", "gpt_oss"])
def test_modelopts_stacked_experts(kind, tmp_path):
    model = tiny.model(kind, torch.float32)
    model.save_pretrained(tmp_path)
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        for name, stack in model.named_parameters():
            if stack.dim() == 3:
                q, scale, overall = aiter_go.quantize_nvfp4(stack.detach().mT)
                stack.data = aiter_go.dequantize_nvfp4(q, scale, overall, torch.float32).mT.contiguous()
                tensors[name], tensors[f"{name}_weight_scale"] = ref.u8(q).mT.contiguous(), scale.mT.contiguous()
                tensors[f"{name}_weight_scale_2"], tensors[f"{name}_input_scale"] = overall, torch.tensor(0.01)
    with tiny.editing(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert tiny.distance(tiny.logits(aiter_go.from_pretrained(tmp_path, activations=False)), tiny.logits(model)) < 1e-5
    assert 1e-3 < tiny.distance(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(model)) < 0.3
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        name = next(name for name in tensors if name.endswith("down_proj_weight_scale"))
        tensors[name] = tensors[name][:3]
    with pytest.raises(ValueError, match=r"down_proj_weight_scale has shape \[3,"):
        aiter_go.from_pretrained(tmp_path)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_w4a4_equals_the_layers_one_by_one(device, format):
    calibrate = {"calibrate": tiny.logits} if format == "nvfp4" else {}
    model = quantized(format=format, dtype=torch.bfloat16, options={"activations": True} | calibrate).to(device)
    stacked, inputs = experts_of(model), routed(model, 30, device)
    if calibrate:  # as in checkpoints, where each expert has its own
        stacked.up_input_scale *= torch.tensor([[1], [3], [0.3], [50]], device=device)
    assert tiny.distance(stacked(*inputs).float(), stacked.apart(True)(*inputs).float()) < 0.02
    assert tiny.distance(stacked(*inputs).float(), experts_of(with_float_experts(model))(*inputs).float()) > 0.05


def test_the_command_calibrates_experts_that_get_no_token(tmp_path, capsys):
    tiny.model("qwen3_moe", num_experts=16).save_pretrained(tmp_path / "floats")
    tiny.tokenizer().save_pretrained(tmp_path / "floats")
    (tmp_path / "text").write_text("w1 w2")
    words = ["quantize", tmp_path / "floats", tmp_path / "out", "--activations", "--calibration", tmp_path / "text"]
    assert _cli.main([*map(str, words), "--device", "cpu"]) == 0
    assert "Model: 0.2 MB before, 0.1 MB after" in capsys.readouterr().err
    assert experts_of(aiter_go.from_pretrained(tmp_path / "out")).down_input_scale.unique().numel() == 1


@pytest.mark.parametrize(
    ("name", "function"), [("gelu", "gelu"), ("gelu_pytorch_tanh", "gelu_tanh"), ("relu2", None), ("mish", None)]
)
def test_activations(device, name, function):
    model = quantized(dtype=torch.bfloat16, hidden_act=name).to(device)
    assert getattr(experts_of(model)._activation, "function", None) == function
    x, ids, weights = routed(model, device=device)
    want = experts_of(with_float_experts(model).float())(x.float(), ids, weights)
    assert tiny.distance(experts_of(model)(x, ids, weights).float(), want) < 0.01


def test_an_activation_is_judged_by_what_it_computes():
    def recognized(gate):
        model = tiny.model("qwen3_moe", torch.float32)
        vars(experts_of(model)).update(_apply_gate=lambda x: gate(*x.chunk(2, -1)), swiglu_limit=3)
        return experts_of(aiter_go.quantize_model(model, verbose=False))._activation

    silu = nn.functional.silu
    assert recognized(lambda g, u: silu(g.clamp(max=3)) * u.clamp(-3, 3)) == aiter_go.Activation("silu", limit=3)
    assert recognized(lambda g, u: silu(g).clamp(max=3) * u.clamp(-3, 3)) is None
    assert recognized(lambda g, u: silu(g) * u.clamp(-1000, 1000)) is None
    assert recognized(lambda g, u: silu(u) * g) is None


@pytest.mark.parametrize("act", ["silu", "mish"])
def test_the_precision_reaches_the_experts(act, monkeypatch):
    model, seen = aiter_go.set_precision(quantized(hidden_act=act), "int8"), []
    for name in ("fused_experts", "grouped_gemm"):
        call = getattr(aiter_go, name)
        monkeypatch.setattr(stacking, name, lambda *a, call=call, **k: seen.append(k["precision"]) or call(*a, **k))
    StackedExperts(experts_of(model).apart(True))(*routed(model))
    assert set(seen) == {"int8"}


def test_empty_slots_and_no_tokens():
    stacked = experts_of(model := quantized("gpt_oss"))
    x, ids, weights = routed(model)
    want = stacked(x, ids[:, :1], weights[:, :1])
    ids[:, 1] = 4
    for form in (stacked, stacked.apart(True)):
        assert tiny.distance(form(x, ids, weights).detach(), want.detach()) < 1e-5
        assert form(x[:0], ids[:0], weights[:0]).shape == (0, 64)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_gradients(device, kind):
    model = quantized(kind, dtype=torch.float32 if device == "cpu" else torch.bfloat16).to(device)
    floats, tokens = with_float_experts(model), tiny.TOKENS.to(device)
    for each in (model, floats):
        each(tokens, labels=tokens).loss.backward()
    names = {"up_bias": "gate_up_proj_bias", "down_bias": "down_proj_bias"}
    for name, parameter in model.named_parameters():
        parent, _, leaf = name.rpartition(".")
        want = floats.get_parameter(f"{parent}.{names.get(leaf, leaf)}").grad.float()
        assert (parameter.grad - want).norm() <= (1e-3 if device == "cpu" else 0.1) * want.norm() + 1e-6, name


@pytest.mark.parametrize("options", [{}, {"activations": True}])
def test_it_compiles_whole(device, options):
    model = quantized("gpt_oss", dtype=torch.bfloat16, options=options).to(device)
    inputs = routed(model, device=device)
    with torch.no_grad():
        compiled = torch.compile(experts_of(model), fullgraph=True, backend="eager")
        ref.assert_same(compiled(*inputs), experts_of(model)(*inputs))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "options", "act"),
    [
        *((format, {}, "silu") for format in FORMATS),
        ("nvfp4", {"activations": True, "calibrate": tiny.logits}, "silu"),
        ("mxfp4", {"activations": True}, "mish"),
    ],
)
@torch.no_grad()
def test_a_graph_follows_the_routing(format, options, act):
    model = quantized(format=format, dtype=torch.bfloat16, options=options, hidden_act=act, **WIDE).cuda()
    experts, inputs, graph = experts_of(model), routed(model, device="cuda"), torch.cuda.CUDAGraph()
    experts(*inputs)
    with torch.cuda.graph(graph):
        y = experts(*inputs)
    for _ in range(2):
        for tensor, new in zip(inputs, routed(model, device="cuda"), strict=True):
            tensor.copy_(new)
        graph.replay()
        ref.assert_same(y, experts(*inputs))


@pytest.mark.parametrize(("kind", "format"), [("llama4_text", "nvfp4"), ("gpt_oss", "awq")])
def test_copies_and_state_dicts(kind, format):
    model, other = quantized(kind, format), quantized(kind, format)
    want = tiny.logits(model)
    ref.assert_same(tiny.logits(pickle.loads(pickle.dumps(model))), want)
    fresh, layered = copy.deepcopy(other), copy.deepcopy(model)
    fresh.load_state_dict(model.state_dict())
    ref.assert_same(tiny.logits(fresh), want)

    mixtures.unstack(layered, *mixtures.names_of(model, StackedExperts))
    state = layered.state_dict()
    other.load_state_dict(state)
    assert type(experts_of(other)) is StackedExperts
    ref.assert_same(tiny.logits(other), want)
    del state[key := next(key for key in state if ".experts.2.down_proj.codes" in key)]
    with pytest.raises(RuntimeError, match=f"Missing key.*{key}"):
        other.load_state_dict(state)


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
def test_a_state_dict_with_float_experts_loads_unrounded(kind):
    saved, model = quantized(kind, options={"skip": "experts"}), quantized(kind)
    with pytest.warns(UserWarning, match="float experts"):
        model.load_state_dict(saved.state_dict())
    ref.assert_same(tiny.logits(model), tiny.logits(saved))


def test_uneven_experts_run_one_by_one(tmp_path):
    model = quantized()
    (name,) = mixtures.names_of(model, StackedExperts)
    mixtures.unstack(model, name)
    experts_of(model)[1]["down_proj"] = aiter_go.QuantizedLinear.from_linear(nn.Linear(32, 64, bias=False), "nvfp4")
    aiter_go.save_pretrained(model, tmp_path)
    again = aiter_go.from_pretrained(tmp_path)
    assert type(experts_of(again)) is Experts
    assert tiny.distance(tiny.logits(again), tiny.logits(with_float_experts(model))) < 1e-5


def test_the_summary_and_what_stays_in_floats(capsys):
    def summary(*args, sizes=None, **options):
        aiter_go.quantize_model(model := tiny.model("qwen3_moe", **sizes or {}), *args, **options)
        return model, capsys.readouterr().err.splitlines()

    model, lines = summary(sizes=WIDE | {"num_experts": 16})
    assert lines[0] == "Model: 7.2 MB before, 2.0 MB after (0.274)"
    assert lines[1].startswith("Converted 4 layers and 1 layer of experts to mxfp4: 1.9 MB, 0.270 of their 7.2 MB")
    aiter_go.quantize_model(model)
    assert "experts: already quantized" in capsys.readouterr().err.replace(" and 2 more", ".experts")
    assert "Skipped model.layers.0.mlp.experts: matched by 'down_proj'" in summary(skip="down_proj")[1]
    assert summary("awq", group_size=64)[1][2].endswith("experts of sizes 64 and 32, expected multiples of 64")


def test_a_refusal_leaves_the_experts_as_they_were():
    model = tiny.model("qwen3_moe")
    floats = experts_of(model)
    floats.down_proj.data[2, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj\.weight holds nan"):
        aiter_go.quantize_model(model)
    assert experts_of(model) is floats and floats.down_proj.shape == (4, 64, 32)


def test_float_experts_are_freed_as_they_are_packed(monkeypatch):
    model = tiny.model("qwen3_moe", num_hidden_layers=2)
    first = weakref.ref(model.model.layers[0].mlp.experts.gate_up_proj.untyped_storage())
    alive, nearest = [], Packed.nearest
    monkeypatch.setattr(Packed, "nearest", lambda *args: alive.append(first() is not None) or nearest(*args))
    aiter_go.quantize_model(model, verbose=False)
    assert alive[0] and not any(alive[len(alive) // 2 :])


def test_a_damaged_float_checkpoint_is_refused(tmp_path):
    tiny.model("qwen3_moe").save_pretrained(tmp_path)
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        tensors["model.layers.0.mlp.experts.1.up_proj.weight"] = torch.zeros(32, 32)
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj\.weight has shape \[32, 32\]"):
        aiter_go.from_pretrained(tmp_path, "mxfp4")
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        del tensors["model.layers.0.mlp.experts.1.up_proj.weight"]
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj\.weight is missing"):
        aiter_go.from_pretrained(tmp_path, "mxfp4")


def test_a_model_that_initialises_its_experts_from_their_parent(tmp_path, monkeypatch):
    """As Qwen3-Omni does."""
    model = tiny.model("qwen3_moe")
    model.save_pretrained(tmp_path)
    own = (base := type(model).__mro__[1])._init_weights

    def init_weights(self, module):
        own(self, module)
        if hasattr(module, "experts"):
            initialization.normal_(module.experts.gate_up_proj)

    monkeypatch.setattr(base, "_init_weights", init_weights)
    loaded = aiter_go.from_pretrained(tmp_path, "mxfp4", verbose=False)
    ref.assert_same(tiny.logits(loaded), tiny.logits(aiter_go.quantize_model(model, verbose=False)))


def test_expert_layers_under_names_that_transformers_changes(tmp_path, monkeypatch):
    """As HY4's are."""
    aiter_go.save_pretrained(model := quantized(), tmp_path)
    with tiny.editing(tmp_path / "model.safetensors") as tensors:
        for key in list(tensors):
            tensors[key.replace("gate_proj", "linear_gate")] = tensors.pop(key)
    steps = {"qwen3_moe": [WeightRenaming("linear_gate", "gate_proj")], "legacy": []}
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", steps.get)
    ref.assert_same(tiny.logits(aiter_go.from_pretrained(tmp_path)), tiny.logits(model))


def test_the_summary_names_experts_of_another_kind(capsys):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "kv_channels": 32, "vocab_size": 32}
    config = transformers.AutoConfig.for_model("jetmoe", num_key_value_heads=1, **sizes)
    aiter_go.quantize_model(transformers.AutoModelForCausalLM.from_config(config))
    assert "experts without transformers' common interface" in capsys.readouterr().err
