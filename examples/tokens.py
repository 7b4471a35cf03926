"""The arguments and batches that the examples on Hugging Face models share."""

import argparse

import torch
from transformers import AutoTokenizer, PreTrainedTokenizerBase

HELD_OUT = 4  # rows


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, got {text!r}")
    return int(text)


def make_parser(description: str | None, rows: str = "rows") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add, default = parser.add_argument, "(default: %(default)s)"
    add("--model", default="distilbert/distilgpt2", help=f"a hub name or a folder {default}")
    add("--steps", type=_positive, default=20, help=default)
    add("--batch", type=_positive, default=4, help=f"{rows} in a step {default}")
    add("--length", type=_positive, default=256, help=f"tokens in a row {default}")
    add("--rate", type=float, default=5e-5, help=f"AdamW's learning rate {default}")
    return parser


def load_tokenizer(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}: {error}")
    if not 2 <= args.length <= tokenizer.model_max_length:
        parser.error(f"--length must be 2 to {tokenizer.model_max_length}, got {args.length}")
    return tokenizer


def split(count: int, args: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Row numbers: [steps, batch] to train on, and a few others to hold out."""
    held = min(HELD_OUT, count // 2)
    order = torch.randperm(count, generator=torch.manual_seed(0))
    turns = torch.arange(args.steps * args.batch).view(args.steps, -1) % (count - held)
    return order[held:][turns], order[:held]


def token_batches(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> tuple[torch.Tensor, torch.Tensor]:
    """Token numbers of `args.text`: [steps, batch, length] to train on, and rows to hold out."""
    tokenizer = load_tokenizer(parser, args)
    # Tokenize no more of a long text than the steps can use; few tokens span over 16 characters.
    text = args.text[: 16 * args.length * (args.steps * args.batch + HELD_OUT)]
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < 2 * args.length:
        parser.error(f"the text has {len(ids)} tokens; it needs twice --length, {2 * args.length}")
    rows = ids.unfold(0, args.length, args.length)
    steps, held = split(len(rows), args)
    return rows[steps], rows[held]
