"""Against the makers' own code, in both directions. A test skips where its package is not installed."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import makers  # noqa: E402
import tiny  # noqa: E402


def assert_same_weights(got, want):
    assert got.keys() == want.keys()
    for name in want:
        torch.testing.assert_close(got[name], want[name], rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("name", makers.MAKERS)
def test_we_decode_what_they_write(name, tmp_path):
    write, format, activations = makers.MAKERS[name]
    want = write(tmp_path, blocks=8)  # only some global scales give ties
    model = aiter_go.from_pretrained(tmp_path)
    assert_same_weights(tiny.decoded(model), want)
    assert {(layer.format, layer.activations) for layer in tiny.packed_layers(model).values()} == {
        (format, activations)
    }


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
    pytest.importorskip("modelopt.torch.quantization")
    want = makers.ours("nvfp4", True, "modelopt", tmp_path)
    assert_same_weights({name: makers.modelopt_decode(makers.stored(tmp_path, name)) for name in want}, want)


def test_autoawq_decodes_what_we_write(tmp_path):
    awq = makers.import_autoawq()
    model = aiter_go.quantize_model(tiny.model(dtype=torch.float16), "awq")
    aiter_go.save_pretrained(model, tmp_path)
    want = tiny.decoded(model)
    stored = {name: makers.stored(tmp_path, name) for name in want}
    got = {name: awq.dequantize_gemm(t["qweight"], t["qzeros"], t["scales"], 4, 64).T for name, t in stored.items()}
    assert_same_weights(got, want)
