"""Forked and spawned children, signals, and processes that share a kernel cache."""

import gc
import multiprocessing
import signal
import subprocess
import sys

import pytest
import torch

import aiter_go
import calls
import programs
import reference as ref
from aiter_go.ops.triton.gemm.basic.gemm_a16wfp4 import gemm_a16wfp4


@pytest.fixture(autouse=True)
def keep_thread_count():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def run(*args):
    done = subprocess.run([sys.executable, programs.__file__, *args], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_children_forked_after_computing(device):
    """Also: importing loads no Go, CPU calls start no CUDA, and a graph can capture the process's first CUDA call."""
    run("fork", device)


def test_the_limit_of_open_files_stays():
    run("open_files", "cpu")


@pytest.mark.cuda
def test_products_follow_torch_into_green_contexts():
    pytest.importorskip("torch.cuda.green_contexts")
    run("green_contexts", "cuda")


def test_a_spawned_child_gets_the_same_bits_every_time(device):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        theirs = pool.apply_async(programs.digests, [device])
        ours = programs.digests(device)
        assert len(ours) == 1
        assert theirs.get(programs.PATIENCE_S) == ours


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")
def test_data_loader_workers():
    def collate(rows):
        programs.work_for_threads()
        return ref.u8(aiter_go.quantize(torch.stack(rows))[0])

    x = calls.integers(8, 64)
    want = collate(list(x))
    gc.collect()  # a forked worker must not be the one to free an earlier test's CUDA objects
    loader = torch.utils.data.DataLoader(
        x, 2, num_workers=2, collate_fn=collate, timeout=programs.PATIENCE_S, multiprocessing_context="fork"
    )
    for _ in range(2):
        ref.assert_same(torch.cat(list(loader)), want)


def test_a_signal_handlers_exception_ends_a_long_cpu_call():
    def interrupt(*_):
        raise KeyboardInterrupt

    m, n, k = 1024, 65536, 16384
    w, scales = ref.random_mxfp4(1, k, "cpu")
    x, y = torch.ones(1, k).expand(m, k), torch.full((m, n), torch.nan, dtype=torch.bfloat16)
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            gemm_a16wfp4(x, w.expand(n, -1), scales.expand(n, -1), y=y)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert y.isnan().any()
    programs.work_for_threads()


@pytest.mark.cuda
def test_eight_processes_race_for_an_empty_cache_and_one_is_killed(tmp_path):
    run("raced_cache", "cuda", tmp_path)


@pytest.mark.cuda
def test_damaged_read_only_impossible_and_full_caches(tmp_path):
    run("hostile_caches", "cuda", tmp_path)
