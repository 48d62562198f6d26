import argparse
import json
import platform
from pathlib import Path

import torch

from aiter_go import _native
from aiter_go._cli import version


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print JSON")
    as_json = parser.parse_args(argv).json
    facts = {**versions(), "cpu": describe_cpu(), **json.loads(_native.call("info"))}
    if torch.version.cuda is None:
        facts["cuda"] = f"not available: torch {torch.__version__} was built without CUDA"
    print(json.dumps(facts, indent=2) if as_json else "\n".join(f"{name:<10}{text}" for name, text in facts.items()))
    return 0


def versions() -> dict[str, str]:
    return {"aiter_go": version(), "python": platform.python_version(), "torch": str(torch.__version__)}


def describe_cpu(instruction_set: str | None = None) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    present = _native.instruction_sets()
    using = f"using {instruction_set or present[0]} of {', '.join(present)}"
    return f"{name}; {torch.get_num_threads()} thread(s); {using}"
