"""Time a patched distilgpt2 step beside the stock one: python -m benchmarks.transformers"""

import argparse
import copy
from functools import partial

import peft
import torch
from transformers import AutoModelForCausalLM

from benchmarks import limit, timing
from benchmarks.lm import target
from dloss.doctor import peak_mib
from dloss.torch.deferred.sources import own
from dloss.transformers import patch

THREADS, SHAPE, TARGET = 2, (8, 256), 1.6
# Up to the width, 768, the logits are held, and not their factors.
TOKENS = 8, 64, 256, 768, 1024, 2048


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
        trained = [p for p in model.parameters() if p.requires_grad]
        results.append([loss, *torch.autograd.grad(loss, trained)])
    for ours, theirs in zip(*results, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item())


def sweep(model: torch.nn.Module, counts: list[int], rounds: int) -> None:
    """No number of tokens should make a patched step slower or larger than the stock one."""
    adapter = peft.LoraConfig("CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True)
    frozen = peft.get_peft_model(copy.deepcopy(model), adapter)
    for kind, stock in ("trained head", model), ("LoRA, frozen head", frozen):
        print(f"\n{kind}: patched / stock", flush=True)
        stock = copy.deepcopy(stock)  # Loaded weights may lie at an odd address, which is slower.
        models = {"patched": patch(copy.deepcopy(stock)), "stock": stock}
        for count in counts:
            ids = torch.randint(model.config.vocab_size, (count,)).view(-1, min(count, SHAPE[1]))
            _check(*models.values(), ids)
            steps = {name: partial(_step, each, ids) for name, each in models.items()}
            ours, theirs = timing.medians(steps, rounds * max(1, 256 // count)).values()
            held, stock_held = (peak_mib(step) or 0 for step in steps.values())
            sizes = f"{ours:.0f} / {theirs:.0f} ms, {held:.0f} / {stock_held:.0f} MiB"
            target(f"{count} tokens: {sizes}", ours <= theirs and held <= stock_held)
    weight = model.get_output_embeddings().weight.detach()
    ms = timing.medians({"copy": partial(own, weight)})["copy"]
    print(f"A copy of the head: {ms:.0f} ms, {weight.nbytes / 2**20:.0f} MiB")


def head(model: torch.nn.Module, rounds: int) -> None:
    """A patched step less its body's, on the weights as they were loaded."""
    ids = torch.randint(model.config.vocab_size, SHAPE, generator=torch.manual_seed(0))

    def body() -> None:
        model.base_model(ids, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    least = limit.matmuls(3 * ids.numel() * model.get_output_embeddings().weight.numel())
    steps = {"step": partial(_step, patch(model), ids), "body": body, "limit": least}
    ms = timing.medians(steps, rounds)
    over, times = (
        (ms["step"] - ms["body"]) / ms["limit"],
        [f"{k} {t:.0f} ms" for k, t in ms.items()],
    )
    target(f"{', '.join(times)}: the head takes {over:.2f}× the limit (target 1.25)", over <= 1.25)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    parser.add_argument("--tokens", nargs="*", type=int, default=TOKENS, help="of the sweep")
    parser.add_argument("--only-sweep", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(THREADS)
    load = partial(AutoModelForCausalLM.from_pretrained, args.model, dtype=torch.float32)
    head(load().train(), args.rounds)
    stock = load().train()
    sweep(stock, args.tokens, args.rounds)
    if args.only_sweep:
        return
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
