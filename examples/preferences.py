"""Tune distilgpt2 on preference pairs with a hand-written loss, patched and stock."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from dloss.transformers import patch
from examples.compare import Run, add_plot_argument, compare, fit
from examples.pairs import FIELDS, Batch, encode, read_pairs
from examples.tokens import load_tokenizer, make_parser, split

BETA = 0.1  # how strongly the loss ties the model to where it started


def margins(model: PreTrainedModel, batch: Batch) -> Tensor:
    """How much likelier each chosen answer is than its rejected one, as a logarithm."""
    logits = model(batch.ids, use_cache=False).logits[:, :-1]
    log_probs = logits.log_softmax(-1).gather(-1, batch.ids[:, 1:, None]).squeeze(-1)
    chosen, rejected = (log_probs * batch.answer[:, 1:]).sum(-1).chunk(2)
    return chosen - rejected


def train(source: str, rate: float, batches: list[Batch], held: Batch, name: str) -> Run:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    model.eval()  # Dropout would drown the small changes that this loss measures.
    if name == "patched":
        patch(model, always=True)  # the only difference between the two runs
    with torch.no_grad():
        *steps, last = [(batch, margins(model, batch)) for batch in (*batches, held)]

    def loss(step: tuple[Batch, Tensor]) -> Tensor:
        """Direct preference optimization, against the margins of the untuned model."""
        batch, untuned = step
        return -F.logsigmoid(BETA * (margins(model, batch) - untuned)).mean()

    return fit(name, model, rate, loss, steps, last)


def main() -> None:
    parser = make_parser(__doc__, rows="pairs")
    about = f"JSON lines with the keys {', '.join(FIELDS)} (default: made from Python's help)"
    parser.add_argument("pairs", nargs="?", default="", type=read_pairs, help=about)
    add_plot_argument(parser, "preferences.png")
    parser.set_defaults(steps=6, batch=16, length=128, rate=2e-6)
    args = parser.parse_args()
    tokenizer = load_tokenizer(parser, args)
    steps, last = split(len(args.pairs), args)
    *batches, held = (
        encode([args.pairs[i] for i in places], tokenizer, args.length) for places in (*steps, last)
    )
    title = f"{args.model}, {args.batch} pairs of up to {args.length} tokens a step"
    compare(partial(train, args.model, args.rate, batches, held), title, args.plot)


if __name__ == "__main__":
    main()
