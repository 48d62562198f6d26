"""The methods "search" and "gptq", on tiny models."""

import copy
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import pad

import aiter_go
from aiter_go._cli import main
from aiter_go._formats import FORMATS, Scheme
from aiter_go._nn import mixtures
from aiter_go._nn.stacked import StackedExperts
from aiter_go._quantize import samples, solver
from aiter_go._quantize.rounding import Rounder
from reference import E2M1

transformers = pytest.importorskip("transformers")
import tiny  # noqa: E402

WORDS = " ".join(f"w{i * i % 31}" for i in range(300))


def uneven(kind="llama", dtype=torch.float32, **changes):
    """With channels of very different sizes, as trained models have."""
    model = tiny.model(kind, dtype, max_position_embeddings=32, **changes)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and name.endswith("weight"):
            parameter.data = torch.randn_like(parameter).exp() / 2
    return model


def ids(rows=32):
    return torch.randint(32, (rows, 32))


def quantized(model, format="nvfp4", **options):
    return aiter_go.quantize_model(copy.deepcopy(model), format, **{"method": "gptq", "verbose": False} | options)


@torch.no_grad()
def error(model, floats):
    tokens = torch.randint(32, (8, 32), generator=torch.Generator().manual_seed(1)).to(model.device)
    return tiny.distance(model(tokens).logits.float().cpu(), floats(tokens.to(floats.device)).logits.float().cpu())


def running_threads():
    """But for the one that tqdm starts with its first bar, and keeps."""
    return {thread for thread in threading.enumerate() if not type(thread).__module__.startswith("tqdm")}


def assert_same_state(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("floats")
    uneven(dtype=torch.bfloat16, num_hidden_layers=2).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "awq"])
def test_gptq_on_own_text_beats_nearest(device, format):
    floats = uneven(num_hidden_layers=2, initializer_range=0.03).to(device)
    assert error(quantized(floats, format), floats) < 0.8 * error(quantized(floats, format, method="nearest"), floats)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "awq"])
@torch.no_grad()
def test_each_method_loses_less_than_the_one_before(device, format):
    floats = nn.Sequential(nn.Linear(128, 256)).to(device)
    floats[0].weight.normal_()
    x = ((torch.randn(1024, 128) + torch.randn(1024, 4) @ torch.randn(4, 128)) * torch.randn(128).exp()).to(device)
    models = [quantized(floats, format, method="nearest")]
    models += [quantized(floats, format, method=method, data=x[:512]) for method in ("search", "gptq")]
    nearest, search, gptq = (tiny.distance(model(x[512:]), floats(x[512:])) for model in models)
    assert gptq < 0.8 * search
    assert search < nearest * (1.02 if format == "mxfp4" else 0.95)  # its scales are too coarse to gain much


@pytest.mark.parametrize(
    ("format", "inputs", "group_size"),
    [("awq", 128, 128), ("awq", 96, 32), ("awq", 40, 32), ("nvfp4", 48, 16), ("mxfp4", 72, 32)],
)
def test_the_search_counts_the_error_in_the_mean_output(device, format, inputs, group_size):
    weights, means, variances = torch.randn(inputs, 72), torch.randn(inputs), torch.rand(inputs)
    global_scales = torch.ones(72, device=device) if format == "nvfp4" else None
    rounder = Rounder(Scheme(format, False, group_size), torch.half if format == "awq" else torch.float, global_scales)
    operands = [x.to(device) for x in (weights, variances + means.square(), means)]

    def blocks(x):
        return pad(x.double().view(inputs, -1), (0, 0, 0, -inputs % group_size)).unflatten(0, (-1, group_size))

    def losses(rounded):
        levels, steps, zeros = (x.cpu().double() for x in rounded[:3])
        levels, steps, zeros = levels.unflatten(0, (-1, group_size)), steps[:, None], zeros[:, None]
        errors = blocks(weights) - levels * steps
        grid = torch.arange(16) - zeros[..., None] if format == "awq" else torch.tensor([*E2M1, *(-v for v in E2M1)])
        least = (blocks(weights)[..., None] - grid * steps[..., None]).abs().amin(-1)
        torch.testing.assert_close(errors.abs(), least, rtol=0, atol=1e-5)  # no error is fed back
        return (blocks(variances) * errors.square()).sum(1) + (blocks(means) * errors).sum(1).square()

    rounded = rounder.search_with_means(*operands)
    torch.testing.assert_close(rounded.losses.cpu().double(), losses(rounded), rtol=1e-4, atol=0)
    assert (losses(rounded) <= 1.0001 * losses(rounder.search(*operands[:2]))).all()


@torch.no_grad()
def test_the_search_of_int4_keeps_the_mean_output(device):
    """By the inputs' squares alone, its error is as large as that of rounding to nearest."""
    floats = nn.Sequential(nn.Linear(256, 256, bias=False)).to(device)
    x = (torch.randn(1024, 256) + torch.randn(256).sign()).to(device)
    models = quantized(floats, "awq", method="nearest"), quantized(floats, "awq", method="search", data=x.split(200))
    nearest, search = (tiny.distance(model(x).mean(0), floats(x).mean(0)) for model in models)
    assert search < 0.3 * nearest


@pytest.mark.parametrize(
    ("kind", "changes", "folds"),
    [
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 2, "mlp_bias": True}, 4),
        ("gpt2", {}, 3),  # not across GELU
        ("qwen3", {}, 4),
        ("phi3", {}, 4),  # into parts of joined layers
        ("gemma", {}, 2),  # not into norms that add 1 to their weight
        ("olmo", {"clip_qkv": 8.0}, 1),  # not across a clamp
        ("olmo2", {}, 2),  # not into norms that come after their layers
    ],
)
def test_folds_leave_the_float_model_as_it_was(device, kind, changes, folds, monkeypatch, capsys):
    monkeypatch.setitem(tiny._CONFIGS, kind, tiny._CONFIGS.get(kind, tiny._SIZES))
    monkeypatch.setattr(type(FORMATS["nvfp4"]), "scale_powers", (0.5,))
    floats, scaled, original = uneven(kind, **changes).to(device), {}, solver.Solver._quantize

    def spy(self, group, seen):
        scaled.update({name: self._weight(name) for name in group})
        original(self, group, seen)

    monkeypatch.setattr(solver.Solver, "_quantize", spy)
    model = quantized(floats, data=ids(4), verbose=True)
    assert f"{folds} sets of channel scales" in capsys.readouterr().err
    for name, weight in scaled.items():
        layer = nn.Linear(*weight.shape[::-1])
        layer.weight.data, layer.bias = weight, model.get_submodule(name).bias
        model.set_submodule(name, layer)
    assert error(model, floats) < 1e-4


@pytest.mark.parametrize(
    ("kind", "format", "folds"),
    [
        ("mixtral", "awq", 2 + 4),  # not into the norm, which the router reads too
        ("qwen3_moe", "nvfp4", 2 + 4),
        ("gpt_oss", "mxfp4", 2),
        ("deepseek_v3", "nvfp4", 2 + 1 + 4),
        ("llama4_text", "nvfp4", 2 + 1 + 4),
    ],
)
@torch.no_grad()
def test_experts(device, kind, format, folds, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(type(FORMATS[format]), "scale_powers", (0.25,))
    floats = uneven(kind).to(device)
    model = quantized(floats, format, verbose=True)
    assert f"{folds} sets of channel scales" in capsys.readouterr().err
    [name] = mixtures.names_of(model, StackedExperts)
    parent, x = name.rpartition(".")[0], []
    floats.get_submodule(parent).register_forward_pre_hook(lambda _, args: x.append(args[0]))
    floats(ids().to(device))
    models = floats, model, quantized(floats, format, method="nearest")
    want, ours, plain = (each.get_submodule(parent)(x[0])[0] for each in models)
    assert tiny.distance(ours, want) < 0.85 * tiny.distance(plain, want)
    aiter_go.save_pretrained(model, tmp_path)
    assert torch.equal(tiny.logits(aiter_go.from_pretrained(tmp_path, device_map=device)), tiny.logits(model))


def test_an_expert_without_tokens_is_named_and_gets_an_input_scale(device, tmp_path):
    floats = uneven("qwen3_moe", torch.bfloat16).to(device)
    with pytest.warns(UserWarning, match="saw no inputs") as caught:
        model = quantized(floats, activations=True, data=ids()[:1, :1])
    assert str(caught[0].message).count("experts.") == 2 * 3
    assert mixtures.names_of(model, StackedExperts)
    aiter_go.save_pretrained(model, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert len({stored[f"model.layers.0.mlp.experts.{e}.down_proj.input_global_scale"].item() for e in range(4)}) == 1


def test_experts_of_a_checkpoint(device, tmp_path):
    floats = uneven("mixtral", torch.bfloat16)
    floats.save_pretrained(tmp_path)
    loaded = aiter_go.from_pretrained(tmp_path, "nvfp4", method="gptq", device_map=device)
    assert mixtures.names_of(loaded, StackedExperts)
    assert_same_state(loaded, quantized(floats, device=device))


def test_mxfp4_gets_no_channel_scales():
    floats = uneven()
    kept, before = dict(quantized(floats, "mxfp4", data=ids(4)).named_parameters()), floats.state_dict()
    torch.testing.assert_close(kept, {name: before[name] for name in kept}, rtol=0, atol=0)


def test_a_skipped_reader_keeps_its_norm():
    floats = uneven()
    layer = quantized(floats, skip="k_proj").model.layers[0]
    assert torch.equal(layer.input_layernorm.weight, floats.model.layers[0].input_layernorm.weight)
    assert not torch.equal(
        layer.post_attention_layernorm.weight, floats.model.layers[0].post_attention_layernorm.weight
    )


def test_own_text_is_seeded_and_leaves_no_trace(device):
    floats = uneven(dtype=torch.float16, attention_dropout=0.5).to(device).train()
    floats.generation_config.repetition_penalty = 2.0
    state, threads = torch.get_rng_state(), running_threads()
    model = quantized(floats, head=True)
    assert torch.equal(torch.get_rng_state(), state) and running_threads() == threads
    assert all(module.training for module in model.modules()) and model.config.use_cache
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert model.generation_config.repetition_penalty == 2.0
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    torch.manual_seed(5)
    assert_same_state(quantized(floats, head=True), model)


@pytest.mark.parametrize("head", [False, True])
@torch.no_grad()
def test_own_text_follows_the_float_head(device, head, monkeypatch):
    """As in GPT-2, the head reads a large constant, on which small differences of its weights decide the token."""
    floats, written, original = uneven("gpt2", tie_word_embeddings=False).to(device), [], samples._of_tokens
    floats.transformer.ln_f.weight.zero_()
    floats.transformer.ln_f.bias.fill_(100)
    floats.lm_head.weight.fill_(1)[7, 0] = 1.25
    floats.lm_head.weight[:, 1] = 16  # in 4 bits, no difference is left beside this
    monkeypatch.setattr(samples, "_of_tokens", lambda rows: written.append(rows) or original(rows))
    quantized(floats, method="search", head=head)
    assert (written[0][:, 2:] == 7).all()


class Tangle(nn.Module):
    """Passes more than one tensor between its blocks, overwrites an input, and has layers of odd sizes outside."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.idle = nn.Linear(21, 40), nn.Linear(21, 40), nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 40)) for _ in range(2))

    def forward(self, x, gain=1.0):
        x = x.clone()
        history = [self.first(x) * gain + self.second(x.relu_())]
        for block in [*self.blocks, self.blocks[0]]:
            history.append(block(sum(history)))
        return history[-1]


@pytest.mark.parametrize("format", ["nvfp4", "awq"])
def test_any_module_with_any_batches(device, format):
    floats, mix = Tangle().to(device), torch.randn(4, 21)
    data = [torch.randn(50, 4) @ mix, (torch.randn(3, 40, 4) @ mix, 0.5), {"x": torch.randn(99, 4) @ mix, "gain": 2.0}]
    with pytest.warns(UserWarning, match="saw no inputs.*: idle$"):
        model = quantized(floats, format, data=iter(data))
    x = (torch.randn(200, 4) @ mix).to(device)
    with torch.no_grad():
        plain = quantized(floats, format, method="nearest")(x)
        assert tiny.distance(model(x), floats(x)) < 0.6 * tiny.distance(plain, floats(x))


def test_an_encoder_and_a_decoder(device):
    config = transformers.T5Config(vocab_size=32, d_model=64, d_kv=32, d_ff=64, num_layers=2, num_heads=2)
    floats = transformers.T5ForConditionalGeneration(config).to(device).eval()
    batch = {"input_ids": ids().to(device), "decoder_input_ids": ids().to(device)}
    with torch.no_grad():
        models = floats, quantized(floats, data=batch), quantized(floats, method="nearest")
        want, ours, plain = (model(**batch).logits for model in models)
    assert tiny.distance(ours, want) < 0.7 * tiny.distance(plain, want)
    with pytest.raises(ValueError, match="cannot write its own text"):
        quantized(floats)


def test_the_same_pass_fixes_the_input_scales(device, tmp_path):
    floats, data, largest = uneven(dtype=torch.bfloat16).to(device), ids().to(device), {}
    model = quantized(floats, activations=True, data=data)
    for name, layer in tiny.packed_layers(model).items():
        layer.register_forward_pre_hook(lambda _, args, name=name: largest.update({name: args[0].abs().max().item()}))
    model(data)
    for name, layer in tiny.packed_layers(model).items():
        assert layer.input_scale.item() * 2688 == pytest.approx(largest[name], rel=0.35)
    aiter_go.save_pretrained(model, tmp_path)
    assert torch.equal(tiny.logits(aiter_go.from_pretrained(tmp_path, device_map=device)), tiny.logits(model))


def test_nearest_takes_data_for_its_input_scales():
    floats, data, options = uneven(), ids(), {"method": "nearest", "activations": True}
    assert_same_state(
        quantized(floats, data=data, **options), quantized(floats, calibrate=lambda m: m(data), **options)
    )


@pytest.mark.parametrize(("failures", "words"), [(1, "10 times the damping"), (3, "got the method 'search'")])
def test_a_hessian_that_will_not_factor_is_named(failures, words, monkeypatch, capsys):
    cholesky, signs = torch.linalg.cholesky_ex, [-1] * failures
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda x: cholesky(x * (signs.pop() if signs else 1)))
    floats = uneven()
    assert error(quantized(floats, verbose=True), floats) < error(quantized(floats, method="nearest"), floats)
    [line] = [line for line in capsys.readouterr().err.splitlines() if words in line]
    assert line.endswith(", ".join(f"model.layers.0.self_attn.{leaf}_proj" for leaf in "qkv"))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ValueError])
def test_a_failure_in_a_late_block_changes_nothing(device, failure):
    model = uneven(dtype=torch.bfloat16, num_hidden_layers=2).to(device)
    before, threads = copy.deepcopy(model), running_threads()

    def spoil(module, args, output):
        if failure is KeyboardInterrupt and threading.current_thread() is not threading.main_thread():
            raise failure
        return output * torch.inf

    model.model.layers[1].mlp.act_fn.register_forward_hook(spoil)
    with pytest.raises(failure, match="input of model.layers.1.mlp.down_proj" if failure is ValueError else None):
        aiter_go.quantize_model(model, "nvfp4", method="gptq", data=[ids(2), ids(2)])
    assert_same_state(model, before)
    assert running_threads() == threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "awq"}, "method is 'awq'"),
        ({"method": "nearest", "data": [ids()]}, "no use for"),
        ({"method": "nearest", "device": "cpu"}, "device was given"),
        ({"data": []}, "data is empty"),
        ({"data": 3}, "data is a int"),
        ({"data": [None]}, "data holds a NoneType"),
        ({"data": "some text"}, "names no folder with a tokenizer"),
        ({"data": iter(lambda: tiny.TOKENS, None)}, "more than 512 batches"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantized(uneven(), **options)


@pytest.mark.parametrize(("format", "data"), [("nvfp4", None), ("awq", WORDS), ("mxfp4", WORDS.split(" w0 "))])
def test_every_way_in_gives_the_same_model(device, folder, format, data):
    loaded = aiter_go.from_pretrained(folder, format, method="gptq", data=data, device_map=device)
    floats = transformers.AutoModelForCausalLM.from_pretrained(folder)
    lent = quantized(floats, format, data=data, device=device)
    assert {x.device.type for x in loaded.state_dict().values()} == {device}
    assert {x.device.type for x in lent.state_dict().values()} == {"cpu"}
    assert_same_state(loaded, lent)
    config = aiter_go.QuantizationConfig(
        format, method="gptq", data=(text for text in data) if type(data) is list else data
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)
    assert theirs.device.type == device
    assert_same_state(theirs, loaded)
    assert error(loaded, floats) < error(quantized(floats, format, method="nearest"), floats)


@pytest.mark.parametrize("data", [None, WORDS])
def test_the_command(folder, tmp_path, data):
    text = tmp_path / "text.txt"
    text.write_text(WORDS)
    options = ["--method", "gptq", "--activations", "--device", "cpu", *["--calibration", str(text)] * bool(data)]
    assert main(["quantize", str(folder), str(tmp_path / "out"), *options]) == 0
    want = aiter_go.from_pretrained(folder, "nvfp4", method="gptq", activations=True, data=data)
    assert torch.equal(tiny.logits(aiter_go.from_pretrained(tmp_path / "out")), tiny.logits(want))
    with pytest.raises(ValueError, match="quantized already"):
        aiter_go.from_pretrained(tmp_path / "out", method="gptq")


def test_a_failure_leaves_the_checkpoint_that_was_there(folder, tmp_path, monkeypatch):
    command = ["quantize", str(folder), str(tmp_path / "out"), "--device", "cpu"]
    assert main(command) == 0
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}

    def fail(*_):
        raise OSError("no memory left")

    monkeypatch.setattr(solver.Solver, "_factors", fail)
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--method", "gptq"])
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before
