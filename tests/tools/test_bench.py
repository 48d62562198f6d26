"""The benchmark and the command line. Times are only checked for consistency with each other, never for size."""

import json
import math
import xml.etree.ElementTree as ElementTree

import pytest
import torch

import aiter_go
import reference as ref
from aiter_go import _cli, _native
from aiter_go._bench import check, latency, mixtures, operations, report, sets, timing


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Small shapes and few repeats. The command's settings are undone afterwards."""
    small = (3, 64, 256)
    for name, value in {
        "CONTEST": (small,) * 6,
        "GEMV": ((40, 256, 2),),
        "AWQ_DEQUANTIZE": ((256, 64),),
        "QUANTIZE": (130, 512),
        "FIRST_CALL": (small, (4, 64, 256)),
        "MIXTURES_CONTEST": ((5, 9, 3, 256, 64),),
        "CPU_DECODE": small,
        "CPU_BATCHES": ((16, 64, 256),),
        "CPU_QUANTIZE": (4, 64),
    }.items():
        monkeypatch.setattr(sets, name, value)
    monkeypatch.setattr(timing, "MAX_CALLS", 4)
    monkeypatch.setattr(timing, "CPU_ROUNDS", 1)
    monkeypatch.setattr(latency, "ROUNDS", 1)
    monkeypatch.setattr(latency, "CALLS", 4)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    _native.force_instruction_set("")


@pytest.fixture
def bench(capsys):
    def run(*argv, device="cpu", status=0):
        got = _cli.main(["bench", *argv, "--device", device, "--json"])
        captured = capsys.readouterr()
        assert got == status, captured.err
        return json.loads(captured.out)["rows"], captured.err

    return run


def test_a_model_is_timed_through_generate_and_checked(bench, device, monkeypatch):
    pytest.importorskip("transformers")
    from aiter_go._integrations.optimize import joined

    rows, _ = bench("model-toy:nvfp4", device=device)
    assert [(row["shape"], row["failure"]) for row in rows] == [
        ([1, 8, 6], None),
        ([16, 8, 6], None),
        ([1, 24, 1], None),
    ]
    assert rows[1]["yardstick_us"].keys() == {"bf16", "bf16 unoptimized"}
    assert rows[1]["plan"].startswith(f"{1e6 * 16 * 6 / rows[1]['us']:.0f} tokens/s")

    gated = joined.GatedProduct.__call__
    monkeypatch.setattr(joined.GatedProduct, "__call__", lambda self, x: -gated(self, x))
    (row,), _ = bench("model-toy:nvfp4", "--m", "4", device=device, status=1)
    assert row["failure"]


@pytest.mark.parametrize("op", operations.NAMES)
def test_every_operation_is_timed_and_checked(bench, device, op):
    (row,), table = bench("3,64,256", "--op", op, device=device)
    assert (row["op"], row["shape"], row["failure"]) == (op, [3, 64, 256], None)
    assert 0 < row["error"] < (2**-6 if "int8" in op else 2**-8)
    assert list(row["yardstick_us"]) == (["bf16"] if device == "cuda" else ["bf16", "fp32"])
    assert row["speedup"] == pytest.approx(min(row["yardstick_us"].values()) / row["us"])
    assert row["tflop_per_s"] * row["us"] == pytest.approx(2 * 3 * 64 * 256 / 1e6)
    assert f"{row['speedup']:.2f}x" in table and row["plan"] in table


@pytest.mark.parametrize(
    ("name", "count"),
    [("demo", 2), ("quantize", 6), ("gemv", 1), ("awq-dequantize", 1), ("host", 2), ("host-gaps", 2), ("cpu", 9)],
)
def test_sets_run(bench, device, name, count):
    rows, _ = bench(name, device=device)
    assert [row["failure"] for row in rows] == [None] * count
    assert all(row["speedup"] > 0 for row in rows)


def test_decoding_on_a_cpu_shows_the_speed_of_reading(bench):
    (row, _), table = bench("cpu:mxfp4")
    assert f"{row['read_us'] / row['us']:.0%} of the speed of reading" in table


@pytest.mark.cuda
def test_the_contests_own_method(bench):
    rows, _ = bench("contest-eager", device="cuda")
    assert rows and all(row["failure"] is None and row["speedup"] > 0 for row in rows)


@pytest.mark.parametrize("op", mixtures.OPERATIONS)
def test_experts_are_timed_and_checked(bench, device, op):
    rows, table = bench(
        f"experts:{op}", f"experts-contest:{op}", "--mixture", "8,2,256,64", "--m", "1,9", device=device
    )
    assert [row["failure"] for row in rows] == [None] * 3 and all(0 < row["error"] < 0.01 for row in rows)
    assert [row["shape"] for row in rows] == [[1, 8, 2, 256, 64], [9, 8, 2, 256, 64], [5, 9, 3, 256, 64]]
    assert [list(row["yardstick_us"]) for row in rows[1:]] == [
        ["grouped_mm" if device == "cuda" else "dense"],
        ["read"],
    ]
    assert "2 experts in use" in table


def test_a_wrong_expert_fails_the_row(bench, monkeypatch):
    right = aiter_go.fused_experts

    def spoiled(x, up, down, ids, weights, **options):
        ids = ids.clone()
        ids[-1, -1] = (ids[-1, -1] + 1) % 8
        return right(x, up, down, ids, weights, **options)

    monkeypatch.setattr(aiter_go, "fused_experts", spoiled)
    rows, _ = bench("experts-skewed:mxfp4,fused", "--mixture", "8,2,256,64", "--m", "200", status=1)
    assert [row["failure"] for row in rows] == ["WRONG RESULT"] * 2


def test_routings():
    sizes = mixtures.Sizes(32, 4, 64, 64)
    counts = {}
    for kind in ("uniform", "skewed", "shared"):
        ids = mixtures.draw_routing(kind, 2000, sizes).ids
        assert (ids.sort().values.diff() > 0).all()
        counts[kind] = ids.flatten().bincount()
    assert counts["uniform"].max() < 1.5 * counts["uniform"].min() and counts["shared"][-1] == 2000
    assert counts["skewed"].max() > 10 * counts["skewed"].min()
    turns = mixtures.disjoint_routings(mixtures.draw_routing("uniform", 1, sizes), 32, 100, "cpu")
    assert sorted(torch.cat([turn.ids.flatten() for turn in turns]).tolist()) == list(range(32))


def test_first_calls_run_in_a_new_process(bench, device):
    rows, _ = bench("first-call", device=device)
    assert [(row["shape"][0], row["failure"], row["speedup"]) for row in rows] == [(3, None, None), (4, None, None)]


def test_options_reach_the_run(bench):
    rows, table = bench("3,64,256:mxfp4", "--dtype", "fp16", "--threads", "1", "--instruction-set", "portable")
    assert list(rows[0]["yardstick_us"]) == ["fp16", "fp32"] and rows[0]["error"] < 2**-11
    assert rows[0]["gb_per_s"] * rows[0]["us"] == pytest.approx((64 * 128 + 256 * 8 + 2 * 3 * (256 + 64)) / 1e3)
    assert "1 thread(s); using portable" in table


def test_a_failed_row_loses_no_other(bench):
    rows, table = bench("1,16,64", "1,17,64", "2,16,64", status=1)  # 17 rows cannot be shuffled
    assert [bool(row["failure"]) for row in rows] == [False, True, False]
    assert "FAILED: ValueError" in table and "geometric mean" not in table


@pytest.mark.parametrize("wrong", [1.02, math.nan])
def test_one_wrong_element_fails_the_row(bench, monkeypatch, wrong):
    right = aiter_go.weight_only_gemm

    def spoiled(*args, **options):
        y = right(*args, **options)
        y[-1, -1] *= wrong
        return y

    monkeypatch.setattr(aiter_go, "weight_only_gemm", spoiled)
    (row,), table = bench("200,256,64:mxfp4", status=1)
    assert row["failure"] == "WRONG RESULT" and "WRONG RESULT" in table


def test_the_benchmarks_quantizer_is_the_reference():
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -1.25, 7]).diag() + torch.eye(10).flip(0) * 4
    for x in (ties, ref.random_floats(64, 250, device="cpu", kind="heavy"), torch.zeros(1, 32)):
        assert torch.equal(check.round_to_mxfp4(x), ref.decode_mxfp4(*ref.quantize_mxfp4(x)))


def test_rotation_is_cold_and_whole(monkeypatch):
    monkeypatch.setattr(timing, "MAX_CALLS", 400)
    monkeypatch.setattr(timing, "cold_bytes", lambda device: 10_000)
    for size, count in ((300, 17), (10**5, 2), (1, 400)):
        copies = timing.rotation([torch.zeros(size, dtype=torch.uint8) for _ in range(2)])
        assert len({tensor.data_ptr() for copy in copies for tensor in copy}) == 2 * count
    for copies in range(2, 401):
        for wanted in (1, 20, 150, 400, 5000):
            calls = timing.calls_per_graph(wanted, copies)
            assert 20 <= calls <= 400 and calls % copies == 0


def test_means_are_geometric_and_split_by_m():
    row = {"set": "s", "op": "o", "dtype": "bf16", "axes": "M,N,K", "us": 1, "yardstick_us": {}, "failure": None}
    row |= {"gb_per_s": 1, "tflop_per_s": 1, "error": 0, "plan": ""}
    rows = [row | {"shape": [m, 1, 1], "speedup": s} for m, s in ((1, 8), (32, 2), (128, 2), (256, 0.5))]
    assert list(report.table(rows))[-3:] == [
        "geometric mean, all: 2.000x (lowest 0.50x)",
        "geometric mean, M <= 32: 4.000x (lowest 2.00x)",
        "geometric mean, M >= 128: 1.000x (lowest 0.50x)",
    ]


def test_a_saved_sweep_prints_and_plots_the_same(device, tmp_path, capsys):
    saved, picture = tmp_path / "run.json", tmp_path / "sweep.svg"
    assert (
        _cli.main(["bench", "sweep", "--layer", "64,256", "--m", "1,4", "--device", device, "--json", str(saved)]) == 0
    )
    table = capsys.readouterr().out
    assert all(row["read_us"] > 0 for row in json.loads(saved.read_text())["rows"])
    pytest.importorskip("matplotlib")
    assert _cli.main(["bench", "--load", str(saved), "--plot", str(picture)]) == 0
    assert capsys.readouterr().out == table
    assert {"N = 64, K = 256", "fused", "fused: limit"} <= set(ElementTree.parse(picture).getroot().itertext())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("", "required"),
        ("frobnicate", "invalid choice"),
        ("bench contests", "'contests' is neither M,N,K"),
        ("bench 0,16,64", "three positive integers"),
        ("bench decode:int3", "'int3' is not an operation of decode"),
        ("bench --device cuda:99", "'cuda:99'"),
        ("bench --device cpu --instruction-set sse9", "sse9"),
        ("bench --threads 0", "--threads"),
        ("bench sweep --layer 64", "--layer"),
        ("bench experts --mixture llama", "--mixture"),
        ("bench experts --mixture 2,4,64,64", "T of at most E"),
        ("bench experts:a4w4", "'a4w4' is not an operation of experts"),
        ("bench --json contest", "ends in .json"),
        ("bench --json absent/run.json", "cannot be written"),
        ("bench --plot sweep.doc", ".svg or .png"),
        ("bench --load absent.json", "absent.json"),
        ("bench --load other.json", "other.json is not a run"),
    ],
)
def test_bad_arguments_are_named(argv, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text('{"rows": [1]}')
    with pytest.raises(SystemExit) as stopped:
        _cli.main(argv.split())
    assert stopped.value.code == 2 and message in capsys.readouterr().err


def test_info(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("AITER_GO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("AITER_GO_CACHE_MB", "7")
    assert _cli.main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["cache"] == f"{tmp_path / 'cache'}; 0 kernel(s); 0.0 of 7 MB"
    assert facts["cpu"].endswith("portable") and facts["torch"] == torch.__version__
    if torch.cuda.is_available():
        assert torch.cuda.get_device_name(0) in facts["cuda:0"] and "libnvrtc" in facts["nvrtc"]
    else:
        assert facts["cuda"].startswith("not available: ")

    (tmp_path / "cache").chmod(0o777)
    assert _cli.main(["info"]) == 0
    assert "not used: the folder belongs to another user, or others can write to it" in capsys.readouterr().out
