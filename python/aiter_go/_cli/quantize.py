import argparse
import sys
from pathlib import Path

import torch

import aiter_go
from aiter_go._checkpoints import makers
from aiter_go._cli import models
from aiter_go._formats import FORMATS
from aiter_go._quantize.calibrate import fix_input_scales

CALIBRATION_TOKENS, WINDOW = 4096, 512


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    models.add_arguments(parser, "a float model's folder, or its name on the hub")
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="the folder to write; a checkpoint in it is replaced")
    add("--layout", choices=makers.MAKERS, help="whose checkpoint to write (default: compressed-tensors or awq)")
    add("--calibration", type=Path, metavar="FILE", help="typical UTF-8 text, which nvfp4 with --activations needs")
    args = parser.parse_args(argv)
    args.format = args.format or models.DEFAULT_FORMAT
    with models.reporting(parser):
        if args.layout:
            makers.check_layout(args.layout, args.format)
        if bool(args.calibration) != (FORMATS[args.format].calibrated and bool(args.activations)):
            raise ValueError("--calibration FILE goes with --format nvfp4 --activations, and they need it")
        if args.out.exists() and not args.out.is_dir():
            raise ValueError(f"OUT is {args.out}, a file: expected a folder")
        if args.out.resolve() == Path(args.model).resolve():
            raise ValueError("OUT is MODEL's own folder, whose float weights would be lost: expected another")
        text = args.calibration and args.calibration.read_text("utf-8-sig")
        model = models.load(args, args.format)
        tokenizer = models.tokenizer(args, model)
        if args.calibration:
            tokens = tokenizer(text, truncation=True, max_length=CALIBRATION_TOKENS).input_ids if tokenizer else []
            if not tokens or not text.strip():
                raise ValueError(f"--calibration needs text in {args.calibration}, and a tokenizer in {args.model}")
            window = min(WINDOW, getattr(model.config, "max_position_embeddings", WINDOW))
            windows = torch.tensor([tokens], device=model.device).split(window, 1)
            fix_input_scales(model, lambda model: all(model(ids) is not None for ids in windows))
        aiter_go.save_pretrained(model, args.out, layout=args.layout, tokenizer=tokenizer)
    size = sum(file.stat().st_size for file in args.out.glob("model*.safetensors"))
    print(f"Wrote {args.out}: {size / 1e6:.1f} MB of weights{'' if tokenizer else ', no tokenizer'}", file=sys.stderr)
    return 0
