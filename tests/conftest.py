"""Runs each test that takes `device` on every back end, and says which back ends this machine lacks."""

import functools
import os
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

pytest.register_assert_rewrite("reference")
torch.compiler.config.force_cudagraph_gc = True  # an earlier test's graph, freed during a capture, would spoil it


@functools.cache
def why_no_cuda():
    """The reason that the CUDA back end cannot run here, or None."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no CUDA device"
    if torch.cuda.get_device_capability() < (8, 0):
        return f"{torch.cuda.get_device_name()} is older than sm_80"
    return None


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need many gigabytes of memory")
    parser.addoption("--trials", type=int, default=4, help="random cases for each property test")


def pytest_generate_tests(metafunc):
    if "trial" in metafunc.fixturenames:
        metafunc.parametrize("trial", range(metafunc.config.getoption("--trials")))


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "huge: needs many gigabytes of memory; left out without --huge")
    if hasattr(config, "workerinput"):  # xdist's workers already fill the cores
        torch.set_num_threads(min(torch.get_num_threads(), 2))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--huge"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("huge")])
        items[:] = [item for item in items if not item.get_closest_marker("huge")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and why_no_cuda():
        pytest.skip(why_no_cuda())


def pytest_terminal_summary(terminalreporter):
    cuda = f"SKIPPED, as {why_no_cuda()}" if why_no_cuda() else f"present ({torch.cuda.get_device_name()})"
    terminalreporter.write_line(f"back ends: cpu present; cuda {cuda}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seed(request):
    """Gives each test its own random numbers, the same in every run, in any order and on every back end."""
    torch.manual_seed(zlib.crc32(request.node.name.replace("cuda", "cpu").encode()))


@pytest.fixture(scope="session")
def vectors():
    """Other projects' outputs, as {group: {case: {tensor: value}}} on the CPU: see vectors/README.md."""
    groups = {}
    for key, value in load_file(Path(__file__).parent / "vectors" / "parity.safetensors").items():
        group, rest = key.split("/")
        case, tensor = rest.rsplit(".", 1)
        groups.setdefault(group, {}).setdefault(case, {})[tensor] = value
    return groups


@pytest.fixture
def as_aiter(monkeypatch):
    """`import aiter` gives aiter_go during one test."""
    import aiter_go

    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    aiter_go.install_as_aiter()
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "aiter"]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def hub():
    """Skips the test unless GPT-2 can be downloaded. With HF_HUB_OFFLINE=1, nothing is tried."""
    pytest.importorskip("transformers")
    client = pytest.importorskip("huggingface_hub")
    try:
        client.get_hf_file_metadata(client.hf_hub_url("openai-community/gpt2", "config.json"), timeout=5)
    except Exception as error:  # its type depends on the client's HTTP library
        pytest.skip(f"the model hub cannot be reached: {error}")
