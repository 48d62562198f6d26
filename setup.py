"""Builds the two native parts: the Go library, and the abi3 module that loads it. pyproject.toml has the rest."""

import filecmp
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

GO_LIBRARY = Extension("aiter_go.libaiter_go", sources=[])
MODULE = Extension(
    "aiter_go._boundary",
    sources=sorted(map(str, Path("pyext/module").glob("*.c"))),
    depends=sorted(map(str, Path("pyext").rglob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    libraries=["dl", "pthread"],
    py_limited_api=True,
)


def require_tools() -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")[0]
    missing = []
    if not shutil.which("go"):
        missing.append("Go 1.26 or newer (no `go` on PATH): see https://go.dev/doc/install")
    if not shutil.which(compiler):
        missing.append(f"a C compiler (no `{compiler}` on PATH): install gcc or clang, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append("Python's headers (no Python.h): install python3-dev or python3-devel")
    if missing:
        sys.exit("Building aiter_go needs " + "; and ".join(missing))


class BuildNative(build_ext):
    def run(self) -> None:
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            sys.exit("aiter_go does not support free-threaded builds of Python: use an ordinary one")
        require_tools()
        # Both halves use one compiler, and not the one that Python happened to be built with.
        os.environ["CC"] = os.environ.get("CC") or "cc"
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        if self.ext_map.get(fullname) is GO_LIBRARY:
            return fullname.replace(".", os.sep) + ".so"
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        if ext is not GO_LIBRARY:
            # Python may add a search path of its own, which means nothing where the wheel is installed.
            self.compiler.linker_so = [word for word in self.compiler.linker_so if not word.startswith("-Wl,-rpath,")]
            return super().build_extension(ext)
        library = self.get_ext_fullpath(ext.name)
        # The same code as -buildmode=c-shared gives. That mode also wants a C header of each cgo package, finds none
        # in Go's cache, and so compiles zstd again on every build: 22 s against 0.6 s.
        mode = ["-buildmode=pie", "-ldflags=-buildmode=c-shared -w"]
        command = ["go", "build", *mode, "-buildvcs=false", "-trimpath", "-o", library, "./pyext/library"]
        if subprocess.call(command, env=os.environ | {"CGO_ENABLED": "1"}):
            sys.exit("Building aiter_go's Go library failed: see Go's message above")

    def copy_file(self, source: str, target: str, *_: object, **__: object) -> tuple[str, bool]:
        """Replaces by rename: writing into a library would crash the processes that have it loaded."""
        changed = not (os.path.exists(target) and filecmp.cmp(source, target))
        if changed:
            os.replace(shutil.copy2(source, f"{target}.{os.getpid()}.tmp"), target)
        return target, changed


setup(
    ext_modules=[GO_LIBRARY, MODULE],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
