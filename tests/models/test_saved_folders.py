"""A saved folder holds one model, whole, and nothing else is lost: through errors, kills and the command line."""

import json
import os
import resource
import shutil

import pytest

transformers = pytest.importorskip("transformers")

import aiter_go  # noqa: E402
import reference as ref  # noqa: E402
import tiny  # noqa: E402
from aiter_go import _cli  # noqa: E402


def command(*words):
    return _cli.main([*map(str, words), "--device", "cpu"])


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def floats(tmp_path):
    tiny.model().save_pretrained(tmp_path / "floats")
    tiny.tokenizer().save_pretrained(tmp_path / "floats")
    return tmp_path / "floats"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refusal(capsys):
    def run(*words):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            command(*words)
        last = capsys.readouterr().err.splitlines()[-1]
        assert stop.value.code == 2 and ": error: " in last
        return last

    return run


def test_the_source_survives_under_any_name(floats, tmp_path, refusal, monkeypatch):
    before, links = files(floats), tmp_path / "links"
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "alias").symlink_to(floats)
    shutil.copytree(floats, links, copy_function=os.symlink)  # as in the hub's cache
    for source, target in ((floats, "~/floats"), ("~/floats", floats), (floats, tmp_path / "alias"), (links, floats)):
        assert "would be lost" in refusal("quantize", source, target)
    assert "would be lost" in refusal("quantize", floats, floats / "absent/..")
    assert files(floats) == before and not (floats / "absent").exists()


def test_an_unknown_users_folder_is_named(floats, out, refusal):
    assert "~no_such_user/a" in refusal("quantize", floats, out, "--activations", "--calibration", "~no_such_user/a")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "vocab.txt", "pytorch_model.bin"])
def test_foreign_files_are_not_replaced(name, floats, out, refusal):
    write(out, {name: '{"database": "mine"}'})
    before = files(out)
    assert f"holds {name}" in refusal("quantize", floats, out) and files(out) == before
    assert f"holds {name}" in refusal("quantize", floats, out / "absent/..") and files(out) == before


def test_companions_travel_and_the_old_ones_go(floats, out, tmp_path):
    extras = {
        "preprocessor_config.json": "{}",
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "../floats"}]),
        "1_Pooling/config.json": "{}",
        "chat_template.jinja": "old",
    }
    write(rich := shutil.copytree(floats, tmp_path / "rich"), extras | {"README.md": "theirs"})
    write(out, mine := {"notes.txt": "mine", "2_mine/notes.txt": "mine"})
    command("quantize", rich, out)
    assert files(out).keys() == {*files(floats), *extras, *mine}
    aiter_go.save_pretrained(aiter_go.from_pretrained(out), tmp_path / "again")
    assert files(tmp_path / "again").keys() >= extras.keys() - {"chat_template.jinja"}
    command("quantize", floats, out)
    assert files(out).keys() == {*files(floats), *mine}


def test_an_adapter_is_not_left_beside_another_model(floats, out, refusal):
    command("quantize", floats, out)
    write(out, {"adapter_config.json": "{}"})
    before = files(out)
    assert "holds adapter_config.json" in refusal("quantize", floats, out) and files(out) == before


def test_companions_travel_from_the_hubs_cache(floats, out, tmp_path):
    repository, commit = tmp_path / "cache/models--some--model", "1" * 40
    write(repository, {"refs/main": commit})
    write(shutil.copytree(floats, repository / "snapshots" / commit / "a/b"), {"preprocessor_config.json": "{}"})
    where = {"cache_dir": tmp_path / "cache", "local_files_only": True, "subfolder": "a/b"}
    aiter_go.save_pretrained(aiter_go.from_pretrained("some/model", "mxfp4", **where), out)
    assert (out / "preprocessor_config.json").exists()


def test_a_tokenizer_saved_apart_stays_with_its_model(out):
    tiny.tokenizer().save_pretrained(out)
    for kind, stays in (("llama", True), ("llama", True), ("gpt2", False)):
        aiter_go.save_pretrained(aiter_go.quantize_model(tiny.model(kind)), out)
        assert (out / "tokenizer.json").exists() == stays


def test_an_image_model(tmp_path, out, refusal):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).save_pretrained(vit := tmp_path / "vit")
    write(vit, {"preprocessor_config.json": '{"size": 8}'})
    assert command("quantize", vit, out) == 0 and files(out)["preprocessor_config.json"] == b'{"size": 8}'
    assert "ViTForImageClassification, expected one that continues text" in refusal("generate", out, "w1")


def test_a_killed_save_is_finished_or_forgotten(out, tmp_path, monkeypatch):
    """A copy of the folder as it is at some moment is what a kill at that moment would leave."""
    old, new = (aiter_go.quantize_model(tiny.model(), format) for format in ("nvfp4", "mxfp4"))
    aiter_go.save_pretrained(old, out, layout="modelopt")
    before, moments, replace = files(out), [], os.replace

    def snapshot(*_):
        moments.append(shutil.copytree(out, tmp_path / str(len(moments))))

    class Watcher:
        def save_pretrained(self, folder):
            snapshot()
            aiter_go.from_pretrained(out)  # which must leave a running save alone

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: snapshot(replace(*paths)))
        aiter_go.save_pretrained(new, out, tokenizer=Watcher(), max_shard_size=20000)
    assert len(moments) > 8
    aiter_go.save_pretrained(new, spare := shutil.copytree(moments[3], tmp_path / "spare"), max_shard_size=20000)
    assert files(spare) == files(out)
    for folder in moments:
        ref.assert_same(
            tiny.logits(aiter_go.from_pretrained(folder)), tiny.logits(old if folder is moments[0] else new)
        )
        assert files(folder) == (before if folder is moments[0] else files(out))


def test_a_failed_write_is_one_line(floats, out, refusal):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*args, **options):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
        try:
            return save(*args, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    save = transformers.PreTrainedModel.save_pretrained
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", limited)
        assert f"{out} could not be written" in refusal("quantize", floats, out)
    assert not out.exists()


def test_text_that_is_not_utf8(floats, out, tmp_path, refusal):
    (text := tmp_path / "text.txt").write_text("w1 é", "latin-1")
    assert f"{text} is not UTF-8" in refusal("quantize", floats, out, "--activations", "--calibration", text)
    assert "PROMPT is not UTF-8" in refusal("generate", floats, os.fsdecode(b"w1 \xe9"))


def test_only_the_start_of_a_long_calibration_text_is_read(floats, out, tmp_path):
    (text := tmp_path / "text.txt").write_bytes(b"w1 w2 w3 " * 2_000_000 + b"\xff")
    assert command("quantize", floats, out, "--activations", "--calibration", text) == 0


def test_ctrl_c_and_version(floats, out, capsys, monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(aiter_go, "from_pretrained", interrupt)
    capsys.readouterr()
    assert command("quantize", floats, out) == 130
    assert capsys.readouterr().err == "python -m aiter_go quantize: interrupted\n"
    with pytest.raises(SystemExit, match="0"):
        _cli.main(["--version"])
    assert capsys.readouterr().out.startswith("aiter_go ")
