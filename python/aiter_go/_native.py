"""Tells the C module about torch. Go is loaded at the first call, and CUDA at the first call that needs it."""

import os
import sys
from pathlib import Path

import torch

from aiter_go._torch_private import OBSERVERS, is_tracing

try:
    from aiter_go._boundary import call, check, configure, eager, set_batch_invariant
except ModuleNotFoundError as error:
    raise ImportError("aiter_go's native parts are not built: run `make build`, or `pip install .`") from error

__all__ = ["call", "check", "eager", "force_instruction_set", "instruction_sets", "is_tracing", "set_batch_invariant"]

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"aiter_go needs torch 2.10 or newer, not {torch.__version__}")


def _library_dirs() -> list[Path]:
    """Where NVRTC may be, best first: the copy that torch was built against, then a toolkit's."""
    torch_dir = Path(torch.__file__).parent
    packages = [f"cu{major}" for major in (torch.version.cuda or "").split(".")[:1] if major] + ["cuda_nvrtc", "cu13"]
    roots = [torch_dir.parent, *(Path(entry) for entry in sys.path if entry)]
    dirs = [root / "nvidia" / package / "lib" for root in roots for package in packages]
    dirs += [torch_dir / "lib", Path(sys.prefix, "lib"), Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")]
    return [folder for folder in dict.fromkeys(dirs) if os.path.isdir(folder)]


configure(
    os.fsencode(Path(__file__).absolute().with_name("libaiter_go.so")),
    os.fsencode(os.pathsep.join(map(str, _library_dirs()))),
    torch.Tensor,  # these two types are known to hold plain memory
    torch.nn.Parameter,
    torch.dtype,
    torch.OutOfMemoryError,
    torch.get_num_threads,
    torch.is_grad_enabled,
    OBSERVERS,
    torch.Tensor.__dlpack_c_exchange_api__,
)


def instruction_sets() -> list[str]:
    """Those that the CPU back end can use on this machine, best first."""
    return call("instruction_sets").split()


def force_instruction_set(name: str) -> None:
    """Makes the CPU back end use one of `instruction_sets()`, or the best again for ""."""
    call("force_instruction_set", name)
