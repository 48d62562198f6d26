"""Against the makers' own code, in both directions. A test skips where its package is not installed."""

import copy
from functools import partial

import pytest
import torch

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import makers  # noqa: E402
import published  # noqa: E402
import tiny  # noqa: E402
from aiter_go._nn import mixtures  # noqa: E402
from aiter_go._nn.stacked import StackedExperts  # noqa: E402


def assert_same_weights(got, want):
    assert got.keys() == want.keys()
    for name in want:
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", makers.MAKERS)
def test_we_decode_what_they_write(name, tmp_path):
    write, format, activations = makers.MAKERS[name]
    want = write(
        tmp_path, sizes={"num_hidden_layers": 8} if "nvfp4" in name else None
    )  # only some global scales give ties
    model = aiter_go.from_pretrained(tmp_path)
    assert_same_weights(tiny.decoded(model), want)
    with mixtures.apart(model):
        schemes = {(layer.format, layer.activations) for layer in tiny.packed_layers(model).values()}
    assert schemes == {(format, activations)}


@pytest.mark.parametrize("name", makers.MIXED)
def test_we_decode_their_fp8(name, tmp_path):
    want = makers.MIXED[name](tmp_path, sizes={"hidden_size": 256, "head_dim": 128})
    model = aiter_go.from_pretrained(tmp_path)
    assert [layer.rpartition(".")[2] for layer in tiny.packed_layers(model)] == ["gate_proj", "up_proj", "down_proj"]
    for layer, weight in want.items():  # some round the scale to bf16 first
        torch.testing.assert_close(model.get_submodule(layer).weight + 0, weight.bfloat16(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("source", ["symmetric", "asymmetric"])
def test_compressed_tensors_runs_our_int4(source, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = int4_model(tmp_path, symmetric=source == "symmetric")
    aiter_go.save_pretrained(model, tmp_path / "ours", layout="compressed-tensors")
    theirs, want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours"), tiny.decoded(model)
    assert tiny.distance(tiny.logits(theirs), tiny.logits(model)) < 0.01
    assert_same_weights({name: theirs.get_submodule(name).weight.detach() for name in want}, want)


@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"act_order": 1}, {"group": -1}, None], ids=str)
def test_gptqmodel_runs_what_we_write(options, tmp_path):
    """Without options, the model is of our own quantizing, with a packed head."""
    if options is None:
        model = aiter_go.quantize_model(tiny.model(dtype=torch.float16), "awq", group_size=32, head=True, skip="o_proj")
    else:
        model = int4_model(tmp_path, **options)
    aiter_go.save_pretrained(model, tmp_path / "ours", layout="gptq")
    makers.save_tokenizer(tmp_path / "ours")
    theirs, weights = makers.gptqmodel_load(tmp_path / "ours")
    assert_same_weights(weights, tiny.decoded(model))
    assert tiny.distance(tiny.logits(theirs), tiny.logits(model)) < 0.01


def int4_model(folder, **options):
    packers = {"_proj$": partial(published.gptq, **options)}
    floats = tiny.model(dtype=torch.float16, intermediate_size=128)
    published.publish(floats, folder / "source", published.gptq_config(**options), packers)
    return aiter_go.from_pretrained(folder / "source")


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(
    ("package", "format", "layout"),
    [
        ("compressed_tensors", "mxfp4", "compressed-tensors"),
        ("compressed_tensors", "nvfp4", "compressed-tensors"),
        ("quark.torch", "mxfp4", "quark"),
    ],
)
def test_transformers_runs_what_we_write(package, format, layout, activations, tmp_path):
    pytest.importorskip(package)
    weights = makers.ours(format, activations, layout, tmp_path)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    distance = tiny.distance(tiny.logits(theirs), tiny.logits(aiter_go.from_pretrained(tmp_path)))
    assert distance < (0.2 if activations else 0.02)  # in NVFP4, they round each weight to bf16 and we do not
    if layout == "compressed-tensors":
        assert_same_weights({name: theirs.get_submodule(name).weight.detach() for name in weights}, weights)


def test_modelopt_decodes_what_we_write(tmp_path):
    makers.import_modelopt()
    want = makers.ours("nvfp4", True, "modelopt", tmp_path)
    assert_same_weights({name: makers.modelopt_decode(makers.stored(tmp_path, name)) for name in want}, want)


def test_gptqmodels_embedding(tmp_path):
    """Only its layer: the quantizer of version 7.7.0 fails to pack one."""
    packers, folder = {"embed": published.gptq_embedding}, tmp_path / "model"
    published.publish(tiny.model(dtype=torch.float16, vocab_size=96), folder, published.gptq_config(version=2), packers)
    with makers.running_gptqmodel():
        from gptqmodel.nn_modules.qlinear.torch import TorchQuantEmbeddings

        theirs = TorchQuantEmbeddings(4, 32, sym=True, desc_act=False, in_features=96, out_features=64, bias=False)
        theirs.load_state_dict(makers.stored(folder, "model.embed_tokens"))
        assert aiter_go.from_pretrained(folder).get_input_embeddings()(tiny.TOKENS).equal(theirs(tiny.TOKENS))


@pytest.mark.parametrize(
    ("maker", "kind"),
    [
        ("modelopt", "qwen3_moe"),
        ("modelopt", "gpt_oss"),
        ("modelopt", "llama4_text"),
        ("quark", "qwen3_moe"),
        ("quark", "gpt_oss"),
    ],
)
def test_their_experts(maker, kind, tmp_path):
    """Any mistake in the layout costs far more than rounding does."""
    floats = tiny.model(kind)
    getattr(makers, f"{maker}_experts")(copy.deepcopy(floats), tmp_path)
    model = aiter_go.from_pretrained(tmp_path)
    assert mixtures.names_of(model, StackedExperts)
    got = model.dequantize().state_dict()
    assert max(tiny.distance(got[key].float(), want.float()) for key, want in floats.state_dict().items()) < 0.15


def test_autoawqs_activation_scales(tmp_path):
    makers.import_autoawq()
    from awq.modules.act import ScaledActivation

    theirs = tiny.model("falcon", torch.float16)
    theirs = published.publish(theirs, tmp_path / "model", published.AUTOAWQ, {"dense|query": published.autoawq})
    block = theirs.transformer.h[0].mlp
    block.act = ScaledActivation(block.act, torch.rand(256).half() + 0.5)
    with tiny.editing(tmp_path / "model/model.safetensors") as tensors:
        tensors |= {key: tensor for key, tensor in theirs.state_dict().items() if ".act." in key}
    assert tiny.distance(tiny.logits(aiter_go.from_pretrained(tmp_path / "model")), tiny.logits(theirs)) < 0.005


def test_autoawq_decodes_what_we_write(tmp_path):
    awq = makers.import_autoawq()
    model = aiter_go.quantize_model(tiny.model(dtype=torch.float16), "awq")
    aiter_go.save_pretrained(model, tmp_path)
    want = tiny.decoded(model)
    stored = {name: makers.stored(tmp_path, name) for name in want}
    got = {name: awq.dequantize_gemm(t["qweight"], t["qzeros"], t["scales"], 4, 64).T for name, t in stored.items()}
    assert_same_weights(got, want)
