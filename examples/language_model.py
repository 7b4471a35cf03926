"""Predict each word from the three before it: with a softmax, then a hierarchical sigmoid."""

import argparse
import math
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import partial

import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dloss.torch as L
from dloss import Tree
from examples.race import LIBRARIES, Entry, race
from examples.text import add_text_argument

CONTEXT, WIDTH, BATCH = 3, 64, 1024
# These bound the time, however long the text is.
MOST_WORDS, MOST_HELD_OUT = 10_000, 50_000
BLOCK, EVERY = 100, 10  # Every tenth block of 100 words is held out.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}"  # the last: Thai, Lao…
_WORD = regex.compile(rf"(?:(?![{_UNSPACED}])(?=\w)\X)+|(?=\S)\X")

Loss = Callable[[Tensor, Tensor], Tensor]


def split(text: str) -> list[str]:
    """Words and signs. Unlike `re`, `regex` keeps accents, vowel signs and joiners in their word.

    In scripts that put no spaces between words, each written character stands for one.
    """
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))


def windows(words: list[str]) -> tuple[Tensor, Tensor]:
    """Rows of context and next word, to train on and held out. Rare words are all number 0."""
    held = torch.arange(len(words) - CONTEXT) // BLOCK % EVERY == EVERY - 1
    counts = Counter(w for w, out in zip(words[CONTEXT:], held.tolist(), strict=True) if not out)
    common = [word for word, count in counts.most_common(MOST_WORDS) if count > 1]
    number = {word: i for i, word in enumerate(common, 1)}
    rows = torch.tensor([number.get(word, 0) for word in words]).unfold(0, CONTEXT + 1, 1)
    return rows[~held], rows[held][:MOST_HELD_OUT]


def softmax_head(counts: Tensor, library: str) -> tuple[nn.Module, Loss]:
    head, cross_entropy = nn.Linear(WIDTH, len(counts)), LIBRARIES[library].cross_entropy
    return head, lambda features, words: cross_entropy(head(features), words)


def huffman_head(counts: Tensor, library: str) -> tuple[nn.Module, Loss]:
    head = L.HSigmoid(WIDTH, Tree.huffman(counts.numpy()))
    table, code = map(torch.from_numpy, head.tree.paths())
    nodes, bits, live = table.clamp(min=0), code.float(), (table >= 0).float()

    def gather_and_bmm(features: Tensor, words: Tensor) -> Tensor:
        """PyTorch has no hierarchical sigmoid, so this builds one of its operators."""
        path = nodes[words]
        z = torch.bmm(F.embedding(path, head.weight), features[..., None])[..., 0] + head.bias[path]
        total = F.binary_cross_entropy_with_logits(z, bits[words], live[words], reduction="sum")
        return total / len(words)

    return head, head if library == "dloss" else gather_and_bmm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_text_argument(parser)
    parser.add_argument("--steps", type=int, help="default: three passes, up to 500 steps")
    args = parser.parse_args()
    words = split(args.text)
    if len(words) < 2 * BLOCK * EVERY:
        parser.error(f"the text has {len(words)} words; it needs at least {2 * BLOCK * EVERY}")
    train, held_out = windows(words)
    counts = train[:, -1].bincount(minlength=2) + 1
    steps = max(1, args.steps or min(500, math.ceil(3 * len(train) / BATCH)))
    batches = torch.randint(len(train), (steps, BATCH), generator=torch.manual_seed(0))
    unigram = (counts / counts.sum())[held_out[:, -1]].log().mean().neg().exp()
    print(
        f"{len(words):,} words, {len(counts):,} classes; counts alone give perplexity {unigram:.1f}"
    )

    def entry(make_head: Callable[[Tensor, str], tuple[nn.Module, Loss]], library: str) -> Entry:
        embedding, mix = nn.Embedding(len(counts), WIDTH), nn.Linear(CONTEXT * WIDTH, WIDTH)
        nn.init.normal_(embedding.weight, std=0.1)
        body = nn.Sequential(embedding, nn.Flatten(), mix, nn.Tanh())
        head, head_loss = make_head(counts, library)

        def loss(rows: Tensor) -> Tensor:
            return head_loss(body(rows[:, :-1]), rows[:, -1])

        def score() -> str:
            total = sum(loss(rows).item() * len(rows) for rows in held_out.split(BATCH))
            return f"held-out perplexity {math.exp(total / len(held_out)):.1f}"

        return Entry(nn.ModuleList([body, head]), lambda step: loss(train[batches[step]]), score)

    race("Words, cross entropy", partial(entry, softmax_head), steps, rate=0.01)
    race("Words, Huffman hierarchical sigmoid", partial(entry, huffman_head), steps, rate=0.01)


if __name__ == "__main__":
    main()
