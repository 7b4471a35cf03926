"""Fine-tune distilgpt2 on a text, patched and stock, and plot loss, step time and peak memory."""

from functools import partial

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from dloss.transformers import patch
from examples.compare import Run, add_plot_argument, compare, fit
from examples.text import add_text_argument
from examples.tokens import make_parser, token_batches


def train(source: str, rate: float, batches: Tensor, held: Tensor, name: str) -> Run:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    if name == "patched":
        patch(model)  # the only difference between the two runs

    def loss(ids: Tensor) -> Tensor:
        return model(ids, labels=ids, use_cache=False).loss

    return fit(name, model, rate, loss, list(batches), held)


def main() -> None:
    parser = make_parser(__doc__)
    add_text_argument(parser)
    add_plot_argument(parser, "finetune.png")
    parser.set_defaults(steps=6, batch=32, length=128)
    args = parser.parse_args()
    title = f"{args.model}, {args.batch}×{args.length} tokens a step"
    compare(partial(train, args.model, args.rate, *token_batches(parser, args)), title, args.plot)


if __name__ == "__main__":
    main()
