"""The command `evaluate`."""

import itertools
import json

import pytest
import torch

import aiter_go
from aiter_go._cli import main
from aiter_go._quantize import text

transformers = pytest.importorskip("transformers")
import tiny  # noqa: E402

IDS = torch.randint(32, (100,), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("evaluate"), tiny.model(dtype=torch.float32)
    model.save_pretrained(root / "floats")
    tiny.tokenizer().save_pretrained(root / "floats")
    aiter_go.save_pretrained(aiter_go.quantize_model(model), root / "packed")
    (root / "text").write_bytes("\r\n".join(f"w{i}" for i in IDS).encode("utf-8-sig"))
    return root


def evaluate(capsys, *args):
    assert main(["evaluate", *map(str, args)]) == 0
    return capsys.readouterr().out


@torch.no_grad()
def test_figures_against_their_definitions(files, capsys, device):
    args = files / "packed", files / "text", "--against", files / "floats", "--window", 25, "--device", device
    report = json.loads(evaluate(capsys, *args, "--json"))
    windows = IDS.view(4, 25)
    floats = transformers.AutoModelForCausalLM.from_pretrained(files / "floats")(windows, labels=windows)
    packed = aiter_go.from_pretrained(files / "packed")(windows, labels=windows)
    p, q = (torch.distributions.Categorical(logits=result.logits[:, :-1]) for result in (floats, packed))
    kl, losses = torch.distributions.kl_divergence(p, q).mean(1), -q.log_prob(windows[:, 1:]).mean(1)
    same = (p.logits.argmax(2) == q.logits.argmax(2)).float().mean(1)
    want = {
        "perplexity": (packed.loss.exp(), packed.loss.exp() * losses.std() / 2),
        "kl": (kl.mean(), kl.std() / 2),
        "top_token_agreement": (same.mean(), same.std() / 2),
    }
    assert (report["tokens"], report["windows"]) == (96, 4)
    assert report["against_perplexity"]["value"] == pytest.approx(floats.loss.exp().item(), rel=1e-3)
    for name, numbers in want.items():
        assert list(report[name].values()) == pytest.approx([number.item() for number in numbers], rel=1e-3)
    assert f"{kl.mean():.4f} +/- {kl.std() / 2:.4f}" in evaluate(capsys, *args)


def test_a_float_model_alone_or_quantized_as_it_loads(files, capsys):
    floats, rest = files / "floats", [files / "text", "--json", "--window", 30]
    alone = json.loads(evaluate(capsys, floats, *rest, "--windows", 1))
    assert (alone["tokens"], alone["perplexity"]["standard_error"], "kl" in alone) == (29, None, False)
    rest += ["--against", floats, "--dtype", "float32"]
    assert json.loads(evaluate(capsys, floats, *rest))["kl"] == {"value": 0, "standard_error": 0}
    assert evaluate(capsys, floats, *rest, "--format", "mxfp4") == evaluate(capsys, files / "packed", *rest)


def test_text_is_tokenized_as_it_arrives(monkeypatch):
    monkeypatch.setattr(text, "PIECE", 50)
    tokenizer, words = tiny.tokenizer(), " ".join(f"w{i}" for i in IDS) + " "
    endless = text.tokens(itertools.cycle(words[i : i + 7] for i in range(0, len(words), 7)), tokenizer)
    assert list(itertools.islice(text.windows(endless, tokenizer, 100), 3)) == [IDS.tolist()] * 3


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", [], "fewer than two tokens"),
        ("w1 w2".encode("utf-16"), [], "not UTF-8"),
        (None, [], "No such file"),
        (b"w1 w2", ["--method", "gptq"], "expected --format"),
    ],
)
def test_refusals(files, tmp_path, capsys, content, options, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", str(files / "floats"), str(tmp_path / "text"), *options])
    assert message in capsys.readouterr().err
