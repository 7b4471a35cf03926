"""Tune all-MiniLM-L6-v2 to find a query's document, with every other document as a negative."""

import argparse
import ast
import csv
import math
import statistics
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoTokenizer

import dloss.torch as L
from dloss.doctor import peak_mib

Pairs = list[tuple[str, str]]  # a query, which may be empty, and its document
# What a header calls the two columns.
_QUERY = {"query", "question", "anchor"}
_DOCUMENT = {"document", "doc", "passage", "answer", "positive", "text"}
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def library_pairs() -> Pairs:
    """For each function and class of Python's library: its docstring's first line, and its name."""
    root, pairs = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        module = path.relative_to(root).with_suffix("").parts
        if _LEFT_OUT.isdisjoint(module):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
                    name = " ".join([*module, node.name]).replace("_", " ")
                    pairs.append(((ast.get_docstring(node) or "").partition("\n")[0], name))
    return pairs


def read_pairs(path: Path, header: bool | None = None) -> Pairs:
    """Tab-separated values, quoted as a spreadsheet does.

    With `header` None, the first row is one if it has the usual names of the two columns.
    """
    csv.field_size_limit(2**31 - 1)  # A document may be longer than the default allows.
    pairs, line = [], 1
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, "excel-tab", strict=True)
        try:
            for row in reader:
                query, document, *more = [cell.strip() for cell in (*row, "", "")]
                if document and not any(more):
                    pairs.append((query, document))
                elif query or any(more):
                    raise ValueError(f"line {line} of {path} needs a query, a tab and a document")
                line = reader.line_num + 1
        except csv.Error:
            raise ValueError(
                f"line {line} of {path} has a field that begins with a quote but does not end with "
                'it; put the field in quotes, and write each " inside it twice'
            ) from None
    first = [name.lower() for name in pairs[0]] if pairs else ["", ""]
    if header is not False and first[0] in _DOCUMENT and first[1] in _QUERY:
        raise ValueError(f"{path} has its documents first; the queries must be the first column")
    named = first[0] in _QUERY and first[1] in _DOCUMENT
    return pairs[1:] if header or (header is None and named) else pairs


class Encoder(torch.nn.Module):
    def __init__(self, source: str, length: int) -> None:
        super().__init__()
        self.tokenizer, self.length = AutoTokenizer.from_pretrained(source), length
        self.model = AutoModel.from_pretrained(source, dtype=torch.float32)
        self.log_scale = torch.nn.Parameter(torch.tensor(math.log(20)))

    def forward(self, texts: list[str]) -> Tensor:
        """The mean of each text's tokens, as a unit vector."""
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self.length, return_tensors="pt"
        )
        tokens = self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        return F.normalize(tokens.sum(1))

    @torch.no_grad()
    def encode_all(self, texts: list[str]) -> Tensor:
        return torch.cat([self(texts[i : i + 256]) for i in range(0, len(texts), 256)])


def fused(queries: Tensor, index: Tensor, answers: Tensor, scale: Tensor) -> Tensor:
    """A query's first answer is its target, and its others are no negatives."""
    return L.linear_cross_entropy(queries, index, answers[:, 0], logit_scale=scale, exclude=answers)


def plain(queries: Tensor, index: Tensor, answers: Tensor, scale: Tensor) -> Tensor:
    logits = scale * queries @ index.T
    rows, places = (answers[:, 1:] >= 0).nonzero(as_tuple=True)
    logits[rows, answers[rows, places + 1]] = -math.inf
    return F.cross_entropy(logits, answers[:, 0])


def report(when: str, encoder: Encoder, index: Tensor, texts: list[str], answers: Tensor) -> None:
    best = L.linear_log_probs(encoder.encode_all(texts), index, answers[:, 0]).argmax
    right = (best[:, None] == answers).any(1).float().mean()
    print(f"{when}: the first result is right for {right:.1%} of {len(texts)} held-out queries")


def cost(step: Callable[[], Tensor]) -> str:
    seconds = []
    for _ in range(3):
        start, loss = time.perf_counter(), step()
        seconds.append(time.perf_counter() - start)
    mib = peak_mib(step)
    memory = "" if mib is None else f", {mib:.0f} MiB"
    return f"loss {loss.item():.4f}, {1e3 * statistics.median(seconds):.0f} ms{memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "(default: %(default)s)"
    about = "lines of a query, a tab and a document (default: docstrings and names from Python)"
    add("pairs", nargs="?", type=Path, help=about)
    about = "whether the first row is a header (default: if it has names such as query, document)"
    add("--header", action=argparse.BooleanOptionalAction, help=about)
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help=default)
    add("--steps", type=int, default=40, help=default)
    add("--batch", type=int, default=128, help=f"queries in a step {default}")
    add("--length", type=int, default=24, help=f"the most tokens of a text {default}")
    add("--rate", type=float, default=1e-4, help=f"AdamW's learning rate {default}")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.rate) <= 0 or args.length < 3:
        parser.error("--steps, --batch and --rate must be above 0, and --length at least 3")
    try:
        given = read_pairs(args.pairs, args.header) if args.pairs else library_pairs()
        pairs = list(dict.fromkeys(given))
        encoder = Encoder(args.model, args.length)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # Documents of like length need little padding.
    documents = sorted(dict.fromkeys(document for _, document in pairs), key=len)
    place, found = {document: i for i, document in enumerate(documents)}, defaultdict(list)
    for query, document in pairs:
        if query:
            found[query].append(place[document])
    if len(found) < 10:
        parser.error(f"there are {len(found)} different queries; at least 10 are needed")
    texts = list(found)
    answers = pad_sequence([torch.tensor(ids) for ids in found.values()], True, -1)
    order = torch.randperm(len(texts), generator=torch.manual_seed(0))
    held, trained = order[: len(order) // 10], order[len(order) // 10 :]
    print(f"{len(texts):,} queries, {len(documents):,} documents", flush=True)

    # The documents keep their first vectors, so only the queries' encoder learns.
    index = encoder.encode_all(documents)
    held_out = encoder, index, [texts[i] for i in held], answers[held]
    report("before", *held_out)

    def backward(
        loss_of: Callable[..., Tensor], rows: Tensor, queries: Tensor | None = None
    ) -> Tensor:
        encoder.zero_grad()
        queries = encoder([texts[i] for i in rows]) if queries is None else queries
        loss = loss_of(queries, index, answers[rows], encoder.log_scale.exp())
        loss.backward()
        return loss

    groups = [{"params": encoder.model.parameters()}, {"params": encoder.log_scale, "lr": 0.01}]
    optimizer = torch.optim.AdamW(groups, args.rate, weight_decay=0.0, fused=True)
    batches = trained[torch.arange(args.steps * args.batch).view(args.steps, -1) % len(trained)]
    for step, rows in enumerate(batches, 1):
        loss = backward(fused, rows)
        optimizer.step()
        print(
            f"step {step}: {loss.item():.4f}, scale {encoder.log_scale.exp().item():.1f}",
            flush=True,
        )
    report("after", *held_out)

    queries = encoder.encode_all([texts[i] for i in trained]).requires_grad_()
    for title, given in (
        (f"a step of {args.batch} queries, with the encoder", (batches[0],)),
        (f"the loss alone, of all {len(trained):,} queries", (trained, queries)),
    ):
        print(title)
        for name, loss_of in ("dloss", fused), ("plain", plain):
            print(f"    {name}: {cost(partial(backward, loss_of, *given))}", flush=True)


if __name__ == "__main__":
    main()
