"""Time others' packages under `python` and under `dloss run`: python -m benchmarks.unchanged

The programs here do not import dloss. Each trains for a few steps in a process of its own.
"""

import argparse
import importlib.util
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

STEPS, QUICK_STEPS = 4, 30  # Page faults make a short step's time noisy, so it takes more.
Log = list[tuple[float, float]]  # each step's loss, and when it ended


def _train(model: torch.nn.Module, loss: Callable[[], torch.Tensor], steps: int = STEPS) -> Log:
    optimizer, log = torch.optim.SGD(model.parameters(), 1e-3), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        log.append((value.item(), time.perf_counter()))
    return log


def ctc() -> Log:
    """Wav2Vec2ForCTC, 2 layers of width 128, 5,000 letters, 8×5 s"""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {"hidden_size": 128, "intermediate_size": 512, "conv_dim": [32] * 7}
    config = Wav2Vec2Config(vocab_size=5000, num_hidden_layers=2, num_attention_heads=4, **sizes)
    config.ctc_loss_reduction = "mean"
    model = Wav2Vec2ForCTC(config).eval()
    audio, labels = torch.randn(8, 80_000), torch.randint(1, 5000, (8, 60))
    return _train(model, lambda: model(audio, labels=labels).loss)


def _gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=256, n_head=4))


def causal() -> Log:
    """GPT2LMHeadModel, 2 layers of width 256, 8×256 tokens"""
    model, ids = _gpt2(), torch.randint(50257, (8, 256))
    return _train(model, lambda: model(ids, labels=ids).loss)


def trl() -> Log:
    """TRL's SFTTrainer on that model"""
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    log: Log = []

    class Clock(TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            log.extend([(logs["loss"], time.perf_counter())] if "loss" in logs else [])

    words = Tokenizer(models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    data = Dataset.from_dict({"input_ids": torch.randint(50257, (8, 256)).tolist()})
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
        config = SFTConfig(folder, max_steps=STEPS, use_cpu=True, bf16=False, **quiet)
        SFTTrainer(_gpt2(), config, None, data, None, tokenizer, callbacks=[Clock()]).train()
    return log


def monai() -> Log:
    """MONAI's DiceCELoss on a UNet, 2×14×64×64×64"""
    from monai.losses import DiceCELoss
    from monai.networks.nets import UNet

    model, loss = UNet(3, 1, 14, (8, 16, 32), (2, 2)), DiceCELoss(to_onehot_y=True, softmax=True)
    volumes, labels = torch.randn(2, 1, 64, 64, 64), torch.randint(14, (2, 1, 64, 64, 64))
    return _train(model, lambda: loss(model(volumes), labels), QUICK_STEPS)


def timm() -> Log:
    """timm's ResNet-10 with its BinaryCrossEntropy, 256×32×32, 21,843 classes"""
    from timm import create_model
    from timm.loss import BinaryCrossEntropy

    model, loss = create_model("resnet10t", num_classes=21843), BinaryCrossEntropy()
    images, labels = torch.randn(256, 3, 32, 32), torch.randint(21843, (256,))
    return _train(model, lambda: loss(model(images), labels), QUICK_STEPS)


PROGRAMS = {f.__name__: f for f in (ctc, causal, trl, monai, timm)}


def _measure(name: str, *launcher: str) -> tuple[list[float], float, float]:
    """The losses, the milliseconds of a step, and the process's peak MiB."""
    command = [sys.executable, *launcher, "-m", "benchmarks.unchanged", "--inside", name]
    log, peak = json.loads(subprocess.check_output(command).splitlines()[-1])
    losses, ends = zip(*log, strict=True)
    seconds = statistics.median(b - a for a, b in zip(ends, ends[1:], strict=False))
    return list(losses), 1e3 * seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PROGRAMS], help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        torch.manual_seed(0)
        log = PROGRAMS[args.inside]()
        return print(json.dumps([log, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))
    for name in args.names:
        print(f"\n{PROGRAMS[name].__doc__}", flush=True)
        if name == "timm" and not importlib.util.find_spec(name):
            print("    skipped: it needs timm and torchvision")
            continue
        found = {"python": _measure(name), "dloss run": _measure(name, "-m", "dloss", "run")}
        torch.testing.assert_close(*(each[0] for each in found.values()), rtol=1e-4, atol=0)
        for how, (losses, ms, peak) in found.items():
            print(f"    {how:10}{ms:8.0f} ms{peak:8.0f} MiB    last loss {losses[-1]:.7g}")


if __name__ == "__main__":
    main()
