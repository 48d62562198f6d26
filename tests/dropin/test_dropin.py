"""`import aiter` gives aiter_go when asked to, in children too, and never otherwise."""

import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import textwrap
import types

import pytest

import aiter_go

RUN = "-m", "aiter_go", "run"


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of its own, with another aiter and a sitecustomize on its path."""
    write(tmp_path / "site" / "aiter" / "__init__.py", "REAL = True")
    write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.customized = True")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))

    def run(*arguments):
        command, env = [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300, check=False)

    return run


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))


def test_submodules_are_the_same_objects(as_aiter):
    ours = [name for name in sys.modules if name.partition(".")[0] == "aiter_go" and "._" not in name]
    assert "aiter_go.ops.triton.gemm_a16wfp4" in ours
    for name in ours:
        module, spec = sys.modules[name], sys.modules[name].__spec__
        assert importlib.util.find_spec(name.replace("aiter_go", "aiter", 1)) is not None
        assert importlib.import_module(name.replace("aiter_go", "aiter", 1)) is module
        assert module.__spec__ is spec


def test_every_form_of_import(as_aiter):
    import aiter
    import aiter.ops.triton.gemm_afp4wfp4 as short
    from aiter.ops.triton.gemm.basic import gemm_afp4wfp4 as long
    from aiter.utility.dtypes import bf16

    assert aiter is aiter_go
    assert short is long is aiter.ops.triton.gemm_afp4wfp4
    assert bf16 is aiter.dtypes.bf16
    assert pickle.loads(pickle.dumps(aiter.QuantType.per_1x32)) is aiter.QuantType.per_1x32
    everything = {}
    exec("from aiter import *", everything)
    assert {"dtypes", "gemm_a4w4", "get_triton_quant", "QuantType"} <= set(everything)


def test_installing_twice_changes_nothing(as_aiter):
    before = list(sys.path), list(sys.meta_path), dict(os.environ)
    aiter_go.install_as_aiter()
    assert (sys.path, sys.meta_path, dict(os.environ)) == before


def test_an_imported_aiter_is_not_replaced(monkeypatch):
    real, path = types.ModuleType("aiter"), list(sys.path)
    monkeypatch.setitem(sys.modules, "aiter", real)
    with pytest.raises(RuntimeError, match="another aiter is already imported"):
        aiter_go.install_as_aiter()
    assert sys.modules["aiter"] is real
    assert sys.path == path


def test_importing_hides_no_aiter_and_loads_no_triton(python):
    source = """
        import sys, torch
        sys.modules["triton"] = None  # importing it now fails
        import aiter_go, aiter_go.ops.triton.utils._triton, aiter
        assert aiter.REAL
    """
    done = python("-c", textwrap.dedent(source))
    assert done.returncode == 0, done.stderr


CHECK = """
    import sys

    def check():
        import aiter.ops.shuffle
        import aiter_go
        assert aiter is aiter_go and sys.modules["aiter.ops.shuffle"] is aiter_go.ops.shuffle
        assert sys.customized
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_inherit_it(python, tmp_path, method):
    main = f"""
    if __name__ == "__main__":
        import multiprocessing
        check()
        worker = multiprocessing.get_context({method!r}).Process(target=check)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    """
    write(tmp_path / "job" / "script.py", CHECK + main)
    if method == "spawn":
        write(tmp_path / "job" / "aiter.py", "raise AssertionError('the aiter beside the script was imported')")
    done = python(*RUN, "job/script.py")
    assert done.returncode == 0, done.stderr


def test_subprocesses_inherit_it(python, tmp_path):
    write(tmp_path / "child.py", CHECK + "    check()")
    source = "import aiter_go, subprocess, sys; aiter_go.install_as_aiter(); subprocess.check_call(sys.argv[1:])"
    done = python("-c", source, sys.executable, "child.py")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("target", "ending"),
    [(["job/main.py"], "1 / 0"), (["-m", "job.main"], "sys.exit(7)"), (["job"], "sys.exit('message')")],
    ids=["script", "module", "folder"],
)
def test_run_behaves_as_python_does(python, tmp_path, target, ending):
    source = f"""
        import atexit, os, pickle, sys

        class Mine: ...

        atexit.register(lambda: print(pickle.dumps(Mine)))
        print(__name__, __package__, __spec__ and __spec__.name, os.path.abspath(__file__), sys.argv, sys.path[0])
        {ending}
    """
    write(tmp_path / "job" / "main.py", source)
    write(tmp_path / "job" / "__main__.py", source)
    arguments = *target, "--help", "-m", "--", "two words"
    ours, plain = python(*RUN, *arguments), python(*arguments)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.endswith(plain.stderr)


@pytest.mark.parametrize(
    ("argv", "message"), [([], "expected SCRIPT"), (["-m"], "expected SCRIPT"), (["absent.py"], "can't open file")]
)
def test_run_without_a_program(as_aiter, monkeypatch, capsys, argv, message):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "argv", sys.argv)
    with pytest.raises(SystemExit) as caught:
        aiter_go._dropin.run(argv)
    assert caught.value.code == 2
    assert message in capsys.readouterr().err


def test_a_failed_import_points_to_the_table(python, tmp_path):
    write(tmp_path / "script.py", "from aiter import gemm_a8w8")
    *_, error, hint = python(*RUN, "script.py").stderr.splitlines()
    assert error.startswith("ImportError: cannot import name 'gemm_a8w8'") and "docs/compatibility.md" in hint
