import argparse
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import Folder
from aiter_go._cli import models
from aiter_go._cli.options import choose_device, size
from aiter_go._messages import progress
from aiter_go._models.evaluate import evaluate
from aiter_go._quantize import text

_ROWS = {
    "perplexity": ("Perplexity", "{:.2f}"),
    "against_perplexity": ("Perplexity of FLOAT_MODEL", "{:.2f}"),
    "kl": ("KL divergence, nats", "{:.4f}"),
    "top_token_agreement": ("Same top token", "{:.1%}"),
}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    help = "a causal language model's folder, or its name on the hub; a float one stays so without --format"
    models.add_arguments(parser, help, default_format="none")
    add = parser.add_argument
    add("text", type=Path, metavar="TEXT", help="a file of UTF-8 text, of any length")
    add("--against", metavar="FLOAT_MODEL", help="also give the KL divergence from this model, and the agreement")
    add("--window", type=size, default=text.WINDOW, metavar="N", help=f"tokens read at once (default: {text.WINDOW})")
    add("--windows", type=size, metavar="N", help="stop after so many (default: at the end of TEXT)")
    add("--json", action="store_true", help="print one JSON object")
    args = parser.parse_args(argv)
    with models.reporting(parser), open(os.path.expanduser(args.text), encoding="utf-8-sig") as stream:
        if args.window < 2:
            raise ValueError("--window is 1, expected at least 2")
        model, tokenizer = _load(args)
        other, length = None, text.window_of(model, args.window)
        if args.against:
            defaults = {name: parser.get_default(name) for name in vars(args) if name not in ("device", "dtype")}
            other, its_tokenizer = _load(argparse.Namespace(**vars(args) | defaults | {"model": args.against}))
            if tokenizer and its_tokenizer and tokenizer.get_vocab() != its_tokenizer.get_vocab():
                raise ValueError(f"{args.model} and {args.against} have different tokenizers, expected the same")
            tokenizer, length = tokenizer or its_tokenizer, text.window_of(other, length)
        if tokenizer is None:
            raise ValueError(f"{args.model} has no tokenizer: save one there")
        windows = text.windows(text.tokens(_pieces(stream), tokenizer), tokenizer, length)
        shown = progress(itertools.islice(windows, args.windows), "Evaluating", True, args.windows, "window")
        report = evaluate(model, other, shown)
    print(json.dumps(report) if args.json else _table(report))
    return 0


def _load(args: argparse.Namespace) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    if args.format or makers.find(Folder(args.model, revision=args.revision)) is not None:
        model = models.load(args, args.format)
    elif args.activations or args.skip or args.head or args.group_size or args.method != "nearest":
        raise ValueError(f"{args.model} is a float model: expected --format with the other options for quantizing")
    else:
        options = {"revision": args.revision, "dtype": args.dtype or "auto", "trust_remote_code": False}
        load: Any = AutoModelForCausalLM.from_pretrained  # its annotation leaves the report out
        model, report = load(
            os.path.expanduser(args.model), output_loading_info=True, device_map=choose_device(args.device), **options
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{args.model} lacks the tensor {missing[0]}, expected a whole causal language model")
    if not model.can_generate() or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise ValueError(f"{args.model} is a {type(model).__name__}, expected a causal language model")
    return model, models.tokenizer(args, model)


def _pieces(stream: Any) -> Iterator[str]:
    try:
        yield from iter(lambda: stream.read(text.PIECE), "")
    except UnicodeDecodeError as error:
        raise ValueError(f"TEXT {stream.name} is not UTF-8 text ({error.reason}): save it as that") from None


def _table(report: dict[str, Any]) -> str:
    lines = [f"{'Tokens predicted':<27}{report['tokens']:,}, in {report['windows']:,} windows"]
    for name, (title, form) in _ROWS.items():
        if name in report:
            numbers = (form.format(number) for number in report[name].values() if number is not None)
            lines.append(f"{title:<27}{' +/- '.join(numbers)}")
    return "\n".join(lines)
