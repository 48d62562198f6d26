"""The scripts in examples/, and the Python in the README and docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import reference as ref

ROOT = Path(__file__).parents[2]
CONTEST_SHAPES = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def assert_typical_script(a, b):
    y = load_example("mxfp4_gemm.py")["mxfp4_matmul"](a, b)
    assert y.dtype == torch.bfloat16
    x64 = ref.decode_mxfp4(*ref.quantize_mxfp4(a))
    for columns, rows in zip(y.split(256, 1), b.split(256), strict=True):  # in pieces that fit a CPU's cache
        ref.assert_product(columns, x64, ref.decode_mxfp4(*ref.quantize_mxfp4(rows)))
    return y


@pytest.mark.parametrize(("m", "n", "k"), CONTEST_SHAPES)
def test_typical_script(as_aiter, device, m, n, k):
    assert_typical_script(ref.random_floats(m, k, device=device), ref.random_floats(n, k, device=device))


def capture_gpt2_layer():
    """{"weight": [N, K], "activations": [M, K]} of one of GPT-2's layers as it reads a sentence, in bf16."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained("openai-community/gpt2")
    text = (
        "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness"
    )
    layer, inputs = model.h[5].mlp.c_fc, []
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained("openai-community/gpt2")(text, return_tensors="pt"))
        return {"weight": layer.weight.T.bfloat16().contiguous(), "activations": inputs[0].bfloat16()}


@pytest.fixture(scope="module")
def gpt2_layer(request):
    """A machine without a network can name a safetensors file of capture_gpt2_layer's in AITER_GO_TEST_GPT2."""
    if path := os.environ.get("AITER_GO_TEST_GPT2"):
        return load_file(path)
    request.getfixturevalue("hub")
    return capture_gpt2_layer()


def test_typical_script_on_gpt2(as_aiter, device, gpt2_layer):
    a, b = gpt2_layer["activations"].to(device), gpt2_layer["weight"].to(device)
    unquantized = a.double() @ b.double().T
    assert (assert_typical_script(a, b) - unquantized).norm() < 0.25 * unquantized.norm()


def test_typical_script_from_the_command_line(tmp_path):
    command = [sys.executable, "-m", "aiter_go", "run", ROOT / "examples" / "mxfp4_gemm.py", "4", "2880", "512"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path, check=False)
    assert done.returncode == 0, done.stderr
    assert 10 < float(re.fullmatch(r"4 x 2880 x 512 on .* by (.*)%\n", done.stdout)[1]) < 25


@pytest.mark.cuda
@pytest.mark.parametrize(("m", "n", "k"), [(7, 80, 320), (600, 272, 1024)])
def test_triton_example_on_ragged_shapes(as_aiter, m, n, k):
    pytest.importorskip("triton")
    (x, x_scales), (w, w_scales) = (ref.quantize_mxfp4(ref.random_floats(rows, k, device="cuda")) for rows in (m, n))
    y = load_example("triton_gemm.py")["mxfp4_matmul"](x, w, x_scales, w_scales)
    ref.assert_product(y, ref.decode_mxfp4(x, x_scales), ref.decode_mxfp4(w, w_scales))


@pytest.mark.cuda
def test_triton_example(as_aiter, capsys):
    pytest.importorskip("triton")
    load_example("triton_gemm.py")["main"]()
    assert "agrees" in capsys.readouterr().out


@pytest.mark.cuda
def test_fp8_error_example(capsys):
    load_example("fp8_error.py")
    errors = re.findall(r"(exact|fp8) +relative error (\S+),", capsys.readouterr().out)
    assert len(errors) == 6
    assert all(float(error) < {"exact": 1e-5, "fp8": 1e-3}[precision] for precision, error in errors)


def documented_examples():
    """A page's `python` blocks run in order, as one program.

    A block that follows `<!-- needs: cuda -->` or `<!-- needs: hub -->` (or both words) is left out of that program,
    and runs after it in a test of its own that may be skipped.
    """
    block = re.compile(r"^(?:<!-- needs: ([a-z ]+) -->\n+)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]:
        text = page.read_text(encoding="utf-8")
        # Blank lines in front keep the page's line numbers in tracebacks.
        blocks = [
            (found[1] or "", "\n" * text.count("\n", 0, found.start(2)) + found[2]) for found in block.finditer(text)
        ]
        for needs in sorted({needs for needs, _ in blocks}):
            sources = [source for its_needs, source in blocks if set(its_needs.split()) <= set(needs.split())]
            marks = [pytest.mark.cuda] if "cuda" in needs else []
            yield pytest.param(page, needs, sources, marks=marks, id=f"{page.name} {needs}".strip())


@pytest.mark.parametrize(("page", "needs", "sources"), list(documented_examples()))
def test_documented_examples(request, as_aiter, monkeypatch, tmp_path, page, needs, sources):
    if "hub" in needs:
        request.getfixturevalue("hub")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for source in sources:
        exec(compile(source, page, "exec"), namespace)
