"""The commands that users type."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import engines
import pytest
import torch

import tiny
from aiter_go._bench import engines as timing
from aiter_go._bench import random_models


def post(port, path, **body):
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def server(tmp_path):
    folder, log = engines.save(tmp_path / "model", "nvfp4", "qwen3", vocab_size=32), tmp_path / "log"
    tiny.tokenizer().save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, "--quantization", "aiter_go"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    for name, value in (engines.OPTIONS | {"skip_tokenizer_init": False}).items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        command.append(flag if isinstance(value, bool) else f"{flag}={value}")
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_LOG_MODEL_INSPECTION": "1"}
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment, start_new_session=True)
    try:
        deadline = time.monotonic() + 900
        while not is_listening(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
            time.sleep(0.5)
        yield port, folder, log
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_vllm_serve(server):
    port, folder, log = server
    prompt = [token % 32 for token in engines.PROMPTS[1]]
    (choice,) = post(port, "/v1/completions", prompt=prompt, max_tokens=1, prompt_logprobs=32)["choices"]
    got = torch.tensor([[step[str(token)]["logprob"] for token in range(32)] for step in choice["prompt_logprobs"][1:]])
    engines.check([(prompt, got)], engines.reference(folder))
    assert engines.LINEAR in log.read_text()


def test_the_plug_in_loads_little_until_it_is_chosen():
    program = """if True:
        import sys, aiter_go
        assert "vllm" not in sys.modules
        from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
        from vllm.plugins import load_general_plugins
        load_general_plugins()
        assert "aiter_go" in QUANTIZATION_METHODS and "aiter_go._integrations.vllm.loading" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_benchmarks_models_run(tmp_path):
    random_models.write(random_models.SHAPES["toy"], "awq", tmp_path)
    with engines.engine(tmp_path) as llm:
        assert llm.apply_model(timing._methods) == [{engines.LINEAR: 8}]
        engines.check(engines.sample(llm), engines.reference(tmp_path))


def test_the_benchmarks_float_models_get_weights_in_the_engine(tmp_path):
    random_models.write(random_models.SHAPES["toy"], "bf16", tmp_path)
    with engines.engine(tmp_path, quantization=None, load_format="dummy") as llm:
        llm.apply_model(random_models.randomize)
        (deviations,) = llm.apply_model(lambda model: {round(p.float().std().item(), 2) for p in model.parameters()})
        assert sorted(deviations) == pytest.approx([0, 0.02, 100], rel=0.05)


@pytest.mark.cuda
def test_bench_vllm():
    command = [sys.executable, "-m", "aiter_go", "bench-vllm", "toy", "--together", "--repeats=1"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert f"8 {engines.LINEAR}" in output and "vs stock" in output
