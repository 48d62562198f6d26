"""What released versions saved still opens, and gives the same results: see released/README.md."""

import json
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from safetensors.torch import load_file

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402

RELEASED = Path(__file__).parents[1] / "released"


def each(pattern):
    """Runs the test for each folder that holds such a file."""
    folders = sorted(file.parent for file in RELEASED.glob(pattern))
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: str(folder.relative_to(RELEASED)))


def unpickle(file):
    return torch.load(file, weights_only=False)


def assert_logits(model, folder, suffix=""):
    """Another processor sums in another order, which 16-bit and 4-bit activations magnify."""
    want = load_file(folder.parent / "logits.safetensors")[folder.name + suffix]
    rounds = model.dtype != torch.float32 or "w4a4" in folder.name
    assert tiny.distance(tiny.logits(model), want) < (0.03 if rounds else 1e-4)


@each("*/layers.pt")
def test_layers(folder, device):
    for name, record in unpickle(folder / "layers.pt").items():
        filled = aiter_go.QuantizedLinear(**record["arguments"])
        filled.load_state_dict(record["state_dict"])
        for layer in (record["layer"], filled):
            assert type(layer) is aiter_go.QuantizedLinear
            assert tiny.digest({"": layer.dequantize()}) == record["weights"], name
            assert layer.state_dict().keys() == record["state_dict"].keys()
            for key, tensor in layer.state_dict().items():
                ref.assert_same(tensor, record["state_dict"][key])
            y = layer.to(device)(record["x"].to(device)).detach().cpu()
            assert tiny.distance(y.float(), record["y"].float()) < 0.005, name


@each("*/split.pt")
def test_split_layers(folder):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        for record in unpickle(folder / "split.pt"):
            assert tiny.distance(record["layer"](record["x"]).detach().float(), record["y"].float()) < 0.005
    finally:
        torch.distributed.destroy_process_group()


@each("*/*/config.json")
def test_checkpoints(folder):
    assert_logits(aiter_go.from_pretrained(folder), folder)


@each("*/*/state_dict.pt")
def test_state_dicts(folder):
    model = aiter_go.from_pretrained(folder)
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    assert_logits(model, folder)


@each("*/*/pickled.pt")
def test_pickled_models(folder, tmp_path):
    writer = json.loads((folder.parent / "versions.json").read_text())["transformers"]
    if Version(transformers.__version__) < Version(writer):
        pytest.skip(f"the pickle also holds classes of transformers {writer}")
    model = unpickle(folder / "pickled.pt")
    assert_logits(model, folder)
    model.save_pretrained(tmp_path)
    assert_logits(aiter_go.from_pretrained(tmp_path), folder)


@each("*/*/adapter")
def test_adapters(folder):
    peft = pytest.importorskip("peft")
    model = peft.PeftModel.from_pretrained(aiter_go.from_pretrained(folder), folder / "adapter")
    assert_logits(model, folder, "/adapter")
