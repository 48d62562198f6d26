import argparse
import sys
import time

import torch

from aiter_go._checkpoints import makers
from aiter_go._checkpoints.files import Folder
from aiter_go._cli import models
from aiter_go._cli.options import size


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    models.add_arguments(parser, "a model's folder, or its name on the hub; a float model is quantized as it loads")
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help="a message for a chat model, or the start of a text")
    add("--max-new-tokens", type=size, default=128, metavar="N", help="(default: 128)")
    add("--temperature", type=temperature, default=0.0, metavar="T", help="(default: 0, the likeliest token)")
    add("--raw", action="store_true", help="continue PROMPT as it is, without the model's chat template")
    args = parser.parse_args(argv)
    with models.reporting(parser):
        from transformers import TextStreamer

        models.check_text(args.prompt, "PROMPT")
        quantized = makers.find(Folder(args.model, revision=args.revision)) is not None
        model = models.load(args, args.format or (None if quantized else models.DEFAULT_FORMAT))
        models.require_text_generation(model)
        if (tokenizer := models.tokenizer(args, model)) is None:
            raise ValueError(f"{args.model} has no tokenizer: save one there")
        chat = bool(tokenizer.chat_template) and not args.raw
        if chat:
            messages = [{"role": "user", "content": args.prompt}]
            tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            tokens = tokenizer(args.prompt).input_ids
        room = getattr(model.config.get_text_config(), "max_position_embeddings", sys.maxsize) - len(tokens)
        if not tokens or room < 1:
            raise ValueError(f"PROMPT has {len(tokens)} tokens, expected from 1 to {room + len(tokens) - 1}")

    ids = torch.tensor([tokens], device=model.device)
    sampling = {"do_sample": True, "temperature": args.temperature} if args.temperature else {"do_sample": False}
    start = time.perf_counter()
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(args.max_new_tokens, room),
        num_beams=1,
        streamer=TextStreamer(tokenizer, skip_prompt=chat, skip_special_tokens=True),
        **sampling,
    )
    count = result.shape[1] - (1 if model.config.is_encoder_decoder else len(tokens))
    print(f"{count} tokens at {count / (time.perf_counter() - start):.1f} a second on {model.device}", file=sys.stderr)
    return 0


def temperature(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise ValueError(text)
    return float(text)
