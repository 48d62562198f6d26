"""What the commands that load a model share."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiter_go
from aiter_go._checkpoints import contents
from aiter_go._checkpoints.files import Folder
from aiter_go._cli.options import choose_device, size
from aiter_go._formats import DEFAULT_FORMAT, FORMATS
from aiter_go._models.load import require_libraries
from aiter_go._quantize.calibrated import METHODS


def add_arguments(parser: argparse.ArgumentParser, model_help: str, default_format: str = DEFAULT_FORMAT) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=model_help)
    add("--format", choices=FORMATS, help=f"for a float model (default: {default_format})")
    add("--method", choices=METHODS, default="nearest", help="how to round; the last loses least (default: nearest)")
    add("--activations", action=argparse.BooleanOptionalAction, help="quantize activations too (W4A4)")
    add("--skip", action="append", default=[], metavar="GLOB", help="leave these layers in floats; repeatable")
    add("--head", action="store_true", help="quantize the output layer too, also if it is tied")
    add("--group-size", type=size, metavar="G", help="for awq (default: the largest of 128, 64 and 32 that fits)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="of activations and of the other weights")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--revision", help="a branch, tag or commit on the hub")


@contextlib.contextmanager
def reporting(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Shows what the user can mend as one line, and hides the libraries' advice."""
    try:
        require_libraries()
        from transformers.utils import logging

        logging.set_verbosity_error()
        if not sys.stderr.isatty():
            logging.disable_progress_bar()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            yield
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {' '.join(str(error).split())}\n")


def load(args: argparse.Namespace, format: str | None, data: Any = None) -> Any:
    device = choose_device(args.device)
    options = {name: getattr(args, name) for name in ("activations", "skip", "head", "group_size", "dtype", "revision")}
    options |= {"method": args.method, "data": data}
    model = aiter_go.from_pretrained(args.model, format, device_map=None if device.type == "cpu" else device, **options)
    precision = getattr(args, "precision", "exact")
    return model if precision == "exact" else aiter_go.set_precision(model, precision)


def require_text_generation(model: Any) -> None:
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise ValueError(f"MODEL is a {type(model).__name__}, expected one that continues text")


def read_text(file: Path, option: str, characters: int) -> str:
    """The start of a file. The rest may be of any length, and is never read."""
    try:
        with open(os.path.expanduser(file), encoding="utf-8-sig") as stream:
            return stream.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{option} {file} is not UTF-8 text ({error.reason}): save it as that") from None


def check_text(text: str, name: str) -> None:
    """Python lets undecodable bytes of the command line through, as surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} is not UTF-8 text") from None


def tokenizer(args: argparse.Namespace, model: Any) -> Any:
    """None if the model comes without one, for which transformers may make up an empty one."""
    from transformers import AutoTokenizer

    try:
        found = AutoTokenizer.from_pretrained(
            os.path.expanduser(args.model), config=model.config, revision=args.revision, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        if not contents.has_tokenizer(Folder(args.model, revision=args.revision)):
            return None
        raise ValueError(f"the tokenizer of {args.model} cannot be read: {error}") from error
    return found if len(found) > len(found.all_special_ids) + 1 else None
