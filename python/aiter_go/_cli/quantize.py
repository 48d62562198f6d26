import argparse
import sys
from pathlib import Path

import torch

from aiter_go._checkpoints import contents, makers
from aiter_go._checkpoints.files import Folder, recover
from aiter_go._cli import models
from aiter_go._formats import FORMATS
from aiter_go._models.save import save
from aiter_go._quantize import samples
from aiter_go._quantize.calibrate import fix_input_scales

CALIBRATION_TOKENS, WINDOW = 4096, 512


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    models.add_arguments(parser, "a float model's folder, or its name on the hub")
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="the folder to write; a checkpoint in it is replaced")
    layouts = [name for name, maker in makers.MAKERS.items() if maker.formats]
    add("--layout", choices=layouts, help="whose checkpoint to write (default: compressed-tensors or awq)")
    add("--calibration", type=Path, metavar="FILE", help="typical UTF-8 text (default: the model writes its own)")
    args = parser.parse_args(argv)
    args.format = args.format or models.DEFAULT_FORMAT
    with models.reporting(parser):
        if args.layout:
            makers.check_layout(args.layout, args.format)
        nearest = args.method == "nearest"
        if nearest and bool(args.calibration) != (FORMATS[args.format].calibrated and bool(args.activations)):
            raise ValueError(
                "with --method nearest, --calibration FILE goes with --format nvfp4 --activations, and they need it"
            )
        out, source = contents.resolve_target(args.out), Folder(args.model, revision=args.revision)
        recover(out)
        if contents.shares_weights(source.path, out):
            raise ValueError(
                "OUT is MODEL's own folder or holds its float weights, which would be lost: expected another"
            )
        contents.check_target(out)
        contents.fetch_companions(source)
        characters = 64 * (CALIBRATION_TOKENS if nearest else samples.MAX_TOKENS)
        text = args.calibration and models.read_text(args.calibration, "--calibration", characters)
        if args.calibration and not text.strip():
            raise ValueError(f"--calibration needs text in {args.calibration}, which has none")
        model = models.load(args, args.format, None if nearest else text)
        tokenizer = models.tokenizer(args, model)
        if args.calibration and nearest:
            tokens = tokenizer(text, truncation=True, max_length=CALIBRATION_TOKENS).input_ids if tokenizer else []
            if not tokens:
                raise ValueError(f"--calibration needs text in {args.calibration}, and a tokenizer in {args.model}")
            window = min(WINDOW, getattr(model.config, "max_position_embeddings", WINDOW))
            windows = torch.tensor([tokens], device=model.device).split(window, 1)
            fix_input_scales(model, lambda model: all(model(ids) is not None for ids in windows))
        save(model, out, args.layout, tokenizer, whole=True)
    size = sum(file.stat().st_size for file in out.glob("model*.safetensors"))
    print(f"Wrote {args.out}: {size / 1e6:.1f} MB of weights{'' if tokenizer else ', no tokenizer'}", file=sys.stderr)
    return 0
