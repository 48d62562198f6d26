"""Programs that need a process of their own: `python programs.py NAME DEVICE [FOLDER]`.

Children use only small tensors on the CPU, because torch's own OpenMP threads do not survive a fork.
"""

import hashlib
import multiprocessing
import os
import re
import resource
import signal
import sys
import threading
from pathlib import Path

import torch

import aiter_go
import calls
import reference as ref
from aiter_go import _plans

CALL = calls.BY_NAME["a16wfp4"]
PATIENCE_S = 120


def start(function, *args):
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    return child


def exit_codes(children):
    """A child that hangs is killed, and counts as None."""
    codes = []
    for child in children:
        child.join(PATIENCE_S)
        codes.append(child.exitcode)
        child.kill()
    return codes


def work_for_threads():
    """A call that is large enough to start goroutines."""
    torch.set_num_threads(2)
    ones = torch.full((1, 1), 0x22, dtype=torch.uint8).expand(512, 2048)
    scales = torch.full((1, 1), 127, dtype=torch.uint8).expand(512, 128)
    y = aiter_go.weight_only_gemm(torch.ones(4, 4096), ones, scales)
    assert torch.equal(y, torch.full((4, 512), 4096.0))


def go_libraries():
    """How many copies are loaded."""
    return len({line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "libaiter_go" in line})


def work_in_a_new_runtime():
    inherited = go_libraries()
    work_for_threads()
    assert go_libraries() == inherited + 1


def capture_as_first_call(tensors, want):
    tensors = {name: tensor.cuda() for name, tensor in tensors.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = CALL(tensors)
    graph.replay()
    calls.assert_same([got[0].cpu()], want)


def descend(generations):
    work_in_a_new_runtime()
    if generations:
        assert exit_codes([start(descend, generations - 1)]) == [0]
        work_for_threads()


def descend_without_descriptors():
    """Each generation's copy of the library then gets the same descriptor."""
    for _ in range(3):
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            return
        os.closerange(3, 1024)
        signal.alarm(PATIENCE_S)
        work_in_a_new_runtime()


def fork(device):
    assert go_libraries() == 0
    tensors = CALL.tensors("cpu")
    want = CALL(tensors)
    work_for_threads()
    assert go_libraries() == 1 and not torch.cuda.is_initialized()

    stop = threading.Event()
    busy = threading.Thread(target=lambda: [work_for_threads() for _ in iter(stop.is_set, True)], daemon=True)
    busy.start()  # so that some forks come while a thread is inside Go
    children = [start(descend, generations) for generations in (0, 0, 0, 3)] + [start(descend_without_descriptors)]
    stop.set()
    busy.join()
    if device == "cuda":
        children.append(start(capture_as_first_call, tensors, want))
    assert exit_codes(children) == [0] * len(children)


def compute_with_cache(folder, ready=None, fate=None):
    os.environ["AITER_GO_CACHE_DIR"] = str(folder)
    tensors = CALL.tensors("cpu")
    want = CALL(tensors)
    tensors = {name: tensor.cuda() for name, tensor in tensors.items()}
    if ready:
        ready.wait(PATIENCE_S)
    if fate == "disk full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
    elif fate == "killed":  # by SIGALRM, 0.1 s into a compilation of about a second
        signal.setitimer(signal.ITIMER_REAL, 0.1)
    calls.assert_same([CALL(tensors)[0].cpu()], want)
    if fate == "killed":
        signal.pause()


def raced_cache(device, folder):
    ready = multiprocessing.get_context("fork").Barrier(8)
    children = [start(compute_with_cache, folder, ready, fate) for fate in ["killed"] + 7 * [None]]
    assert exit_codes(children) == [-signal.SIGALRM] + 7 * [0]
    assert list(Path(folder).glob("*.zst"))


def hostile_caches(device, folder):
    root = Path(folder)
    assert exit_codes([start(compute_with_cache, root / "good")]) == [0]
    good = {entry.name: entry.read_bytes() for entry in (root / "good").iterdir()}
    assert good
    damages = {
        "cut": lambda data: data[: len(data) // 2],
        "flipped": lambda data: data[:-40] + bytes([data[-40] ^ 1]) + data[-39:],
        "read_only": lambda data: b"",
    }
    for name, damage in damages.items():
        (root / name).mkdir(0o700)
        for entry, data in good.items():
            (root / name / entry).write_bytes(damage(data))
    (root / "read_only").chmod(0o500)
    (root / "file").touch()
    children = [start(compute_with_cache, root / name) for name in [*damages, "file/impossible"]]
    children.append(start(compute_with_cache, root / "full", None, "disk full"))
    assert exit_codes(children) == [0] * len(children)
    for name in ("cut", "flipped"):
        assert all((root / name / entry).read_bytes() != damages[name](data) for entry, data in good.items())


def open_files(device):
    limits = (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    def compute():
        aiter_go.quantize(torch.ones(1, 32, device=device))
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits

    compute()
    assert exit_codes([start(compute)]) == [0]  # it starts Go anew


def green_contexts(device):
    from torch.cuda.green_contexts import GreenContext

    weight = ref.random_mxfp4(4096, 4096, device)
    w64 = aiter_go.dequantize(*weight, dtype=torch.float32).double()
    xs = [ref.random_floats(m, 4096, device=device, dtype=torch.bfloat16) for m in (1, 8, 64, 640, 1100)]
    plans = [_plans.describe(len(x), 4096, 4096, activations="float") for x in xs]
    wanted = [aiter_go.weight_only_gemm(x, *weight) for x in xs]
    torch.cuda.synchronize()

    def multiply():
        results = []
        for x in xs:
            late = torch.zeros_like(x)
            for _ in range(2):  # the first call may wait for the compiler
                late.zero_()
                torch.cuda._sleep(20_000_000)
                y = aiter_go.weight_only_gemm(late.copy_(x), *weight)
            results.append(y)
        torch.cuda.current_stream().synchronize()
        return results

    for sms in (16, 32):  # the second context may get the handle of the first
        green = GreenContext.create(num_sms=sms, device_id=0)
        green.set_context()
        ctas = int(re.search(r"ctas=(\d+)", _plans.describe(4096, 4096, 4096))[1])
        runs = [multiply()]
        green.pop_context()
        if hasattr(green, "Stream"):
            with torch.cuda.stream(green.Stream()):
                runs.append(multiply())
        assert ctas <= 2 * sms
        for results in runs:
            for x, y, want, plan in zip(xs, results, wanted, plans, strict=True):
                ref.assert_product(y, x.double(), w64)
                assert "stream-k" in plan or torch.equal(y, want), plan
        torch.cuda.synchronize()
        del green


def digests(device):
    """The different results of 100 products that are long enough to be split along K."""
    torch.manual_seed(0)
    qweight, qzeros = (ref.random_bytes(rows, 256, device=device).view(torch.int32) for rows in (8192, 64))
    scales, x = (ref.random_floats(*shape, device=device, dtype=torch.float16) for shape in [(64, 512), (16, 8192)])
    results = [aiter_go.awq_gemm(x, qweight, scales, qzeros) for _ in range(100)]
    return {hashlib.sha256(y.cpu().numpy().tobytes()).hexdigest() for y in results}


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
