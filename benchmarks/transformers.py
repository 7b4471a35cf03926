"""Time a patched distilgpt2 step beside the stock one: python -m benchmarks.transformers"""

import argparse
import copy
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks import timing
from dloss.doctor.system import peak_mib
from dloss.transformers import patch

THREADS, SHAPE, TARGET = 2, (8, 256), 1.6


def _step(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def _check(patched: torch.nn.Module, stock: torch.nn.Module, ids: torch.Tensor) -> None:
    """Refuse to time a wrong result."""
    results = []
    for model in (patched, stock):
        torch.manual_seed(0)
        loss = model(ids, labels=ids, use_cache=False).loss
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    torch.set_num_threads(THREADS)
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    models = {"patched": patch(copy.deepcopy(stock)), "stock": stock}
    ids = torch.randint(stock.config.vocab_size, SHAPE, generator=torch.manual_seed(0))
    _check(*models.values(), ids[:2])
    if not args.eager:
        models |= {f"{name}, compiled": torch.compile(model) for name, model in models.items()}
    steps = {name: partial(_step, model, ids) for name, model in models.items()}

    print(f"== {args.model}, {SHAPE[0]}×{SHAPE[1]} tokens, forward plus backward ==", flush=True)
    ms = timing.medians(steps, args.rounds)
    speedup = ms["stock"] / ms["patched"]
    verdict = "met" if speedup >= TARGET else "MISSED"
    print(f"patched: {speedup:.2f}× stock (target {TARGET}, {verdict})")
    for name, step in steps.items():
        peak = "" if (mib := peak_mib(step)) is None else f"{mib:8.0f} MiB"
        print(f"    {name:18}{ms[name]:8.0f} ms{ms[name] / ms['patched']:8.2f}×{peak}", flush=True)


if __name__ == "__main__":
    main()
