"""The commands `chat` and `generate` on standard input."""

import io
import re

import pytest
import torch

import aiter_go
from aiter_go import _cli

transformers = pytest.importorskip("transformers")

import tiny  # noqa: E402

TEMPLATE = (
    "{% for m in messages %}{{ {'system': 'w29', 'user': 'w30', 'assistant': 'w31'}[m.role] }} {{ m.content }} "
    "{% endfor %}w31"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("chat"), tiny.tokenizer()
    tokenizer.chat_template = TEMPLATE
    torch.manual_seed(0)
    aiter_go.save_pretrained(aiter_go.quantize_model(tiny.model(max_position_embeddings=24)), path, tokenizer=tokenizer)
    return path


@pytest.fixture
def run(folder, monkeypatch, capsys):
    def call(command, typed, *words, model=folder):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed)))
        capsys.readouterr()
        assert _cli.main([command, str(model), "--device", "cpu", "--max-new-tokens", "3", *words]) == 0
        return capsys.readouterr()

    return call


@pytest.fixture
def prompts(monkeypatch):
    """What the model was asked to continue."""
    seen, generate = [], transformers.LlamaForCausalLM.generate

    def spy(self, ids, **options):
        seen.append(tiny.tokenizer().decode(ids[0]))
        return generate(self, ids, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", spy)
    return seen


def test_a_conversation(run, prompts):
    out, err = run("chat", b"w1 w2\r\n\nw3\n/clear\nw4", "--system", "w5")
    answers = [line.strip() for line in out.splitlines()]
    assert [len(answer.split()) for answer in answers] == [3, 3, 3]
    opening = "w29 w5 w30"
    assert prompts == [f"{opening} w1 w2 w31", f"{opening} w1 w2 w31 {answers[0]} w30 w3 w31", f"{opening} w4 w31"]
    assert len(re.findall(r"3 tokens at [\d.]+ a second on cpu", err)) == 3


def test_earlier_turns_are_not_read_again(run, monkeypatch):
    from aiter_go._integrations.optimize import cache

    read, forward = [], torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: read.append(ids.shape[1]) or forward(self, ids)
    )
    typed = b"w1 w2\nw3\n/clear\nw1 w4\n"
    got = run("chat", typed).out
    assert [count for count in read if count > 1] == [4, 4, 2]
    monkeypatch.setattr(cache, "rewind", lambda given, count: False)
    assert run("chat", typed).out == got


def test_a_conversation_longer_than_the_context(run, prompts):
    _, err = run("chat", b"w1 " * 9 + b"\n" + b"w2 " * 30 + b"\n" + b"w3 " * 9 + b"\n")
    assert prompts == ["w30 " + "w1 " * 9 + "w31", "w30 " + "w3 " * 9 + "w31"]
    assert "takes 32 tokens" in err
    assert "Forgetting" in err


def test_ctrl_c_ends_only_the_answer(run, prompts, monkeypatch):
    put, calls = transformers.TextStreamer.put, iter(range(99))

    def interrupt(self, tokens):
        put(self, tokens)
        if next(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(transformers.TextStreamer, "put", interrupt)
    out, err = run("chat", b"w1\nw2\n")
    assert [len(line.split()) for line in out.splitlines()] == [2, 3]
    assert "ordinary" not in err


def test_generate_reads_standard_input(run):
    want = run("generate", b"", "--raw", "w1 w2").out
    assert len(want.split()) == 5
    assert run("generate", b"w1 w2\n", "--raw").out == want
    assert run("generate", b"\xef\xbb\xbfw1 w2\r\n", "-", "--raw").out == want


@pytest.mark.parametrize(
    ("command", "typed", "message"),
    [("generate", b"", "is empty"), ("generate", b"\xff\xfew", "not UTF-8"), ("chat", b"\xff\n", "not UTF-8")],
)
def test_bad_input(run, capsys, command, typed, message):
    with pytest.raises(SystemExit) as stop:
        run(command, typed)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
