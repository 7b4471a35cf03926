"""Fine-tune wav2vec2 on your recordings, with dloss's CTC and with PyTorch's side by side.

The folder holds WAV files, each with its transcript in UTF-8 beside it: a.wav and a.txt.
"""

import argparse
import struct
import time
import unicodedata
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import Tensor
from transformers import AutoModelForCTC, AutoProcessor

from examples.race import LIBRARIES

SHORTEST, LONGEST = 0.25, 40  # seconds: the memory of attention grows with their square


class Utterance(NamedTuple):
    name: str
    sound: Tensor
    labels: Tensor


def read_sound(path: Path, rate: int) -> np.ndarray:
    """In one channel, at `rate` samples a second."""
    with warnings.catch_warnings(action="ignore"):  # of tags, and of a stream's unknown length
        own_rate, stored = wavfile.read(path)
    if not SHORTEST * own_rate <= len(stored) <= LONGEST * own_rate:
        seconds = len(stored) / own_rate
        raise ValueError(f"it lasts {seconds:.2f} seconds; allowed are {SHORTEST} to {LONGEST}")
    sound = stored.reshape(len(stored), -1).mean(1, dtype=float)
    if stored.dtype.kind != "f":
        sound = sound / 2 ** (8 * stored.itemsize - 1) - (stored.dtype.kind == "u")
    if not np.isfinite(sound).all():
        raise ValueError("it holds NaN or an infinity")
    return resample_poly(sound, rate, own_rate).astype(np.float32)


def read_labels(path: Path, tokenizer: Any) -> list[int]:
    """In the model's own letters, which may have another case and no accent."""
    letters = tokenizer.get_vocab()
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path.name} is not UTF-8: {error}") from None

    def spelt(character: str) -> str:
        for form in character, unicodedata.normalize("NFKD", character)[0]:
            for cased in form, form.upper(), form.lower():
                if all(letter in letters for letter in cased):
                    return cased
        if character.isalnum():  # It was spoken, so leaving it out would teach the model a mistake.
            raise ValueError(f"{path.name} has {character!r}, which the model cannot spell")
        return " "

    text = unicodedata.normalize("NFC", text).replace("’", "'")
    return tokenizer(" ".join("".join(map(spelt, text)).split())).input_ids


def read_folder(parser: argparse.ArgumentParser, folder: Path, processor: Any) -> list[Utterance]:
    found, rate = [], processor.feature_extractor.sampling_rate
    # macOS leaves a hidden ._a.wav beside each file that it copies.
    for path in sorted(p for p in folder.glob("[!.]*") if p.suffix.lower() == ".wav"):
        try:
            labels = read_labels(path.with_suffix(".txt"), processor.tokenizer)
            sound = processor.feature_extractor(read_sound(path, rate), sampling_rate=rate)
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {path}: {error}")
        except (struct.error, UnboundLocalError):  # SciPy's, for a header with no sound after it
            parser.error(f"cannot use {path}: it ends too soon")
        arrays = torch.tensor(sound.input_values[0]), torch.tensor(labels, dtype=torch.int64)
        found.append(Utterance(path.name, *arrays))
    if not found:
        parser.error(f"{folder} holds no WAV file")
    return found


class Trainee:
    def __init__(self, library: str, source: str, rate: float) -> None:
        self.ctc_loss = LIBRARIES[library].ctc_loss  # the only difference between the two
        # Without dropout and masking, the two runs see the same and can be compared.
        self.model = AutoModelForCTC.from_pretrained(source, dtype=torch.float32).eval()
        self.model.freeze_feature_encoder()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate, fused=True)

    def step(self, batch: list[Utterance]) -> tuple[float, float]:
        """The loss, and the milliseconds of its own forward and backward."""
        # This model takes no attention mask, so it hears each recording without padding.
        scores = [self.model(u.sound[None]).logits[0].log_softmax(1) for u in batch]
        log_probs = torch.nn.utils.rnn.pad_sequence(scores)
        labels = [u.labels for u in batch]
        lengths = [len(a) for a in scores], [len(a) for a in labels]
        blank, start = self.model.config.pad_token_id, time.perf_counter()
        loss = self.ctc_loss(log_probs, torch.cat(labels), *lengths, blank)
        if loss.isinf():
            names = " or ".join(u.name for u in batch)
            raise SystemExit(
                f"the transcript of {names} has more letters than its sound has frames"
            )
        (gradient,) = torch.autograd.grad(loss, log_probs)
        ms = 1e3 * (time.perf_counter() - start)
        log_probs.backward(gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item(), ms

    @torch.no_grad()
    def hear(self, utterance: Utterance) -> Tensor:
        return self.model(utterance.sound[None]).logits[0].argmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=2, help="recordings in a step")
    parser.add_argument("--rate", type=float, default=1e-5, help="the learning rate")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.rate) <= 0:
        parser.error("--steps, --batch and --rate must be positive")
    processor = AutoProcessor.from_pretrained(args.model)
    data = read_folder(parser, args.folder, processor)
    trainees = {name: Trainee(name, args.model, args.rate) for name in LIBRARIES}
    print(f"{data[0].name} before: {processor.decode(trainees['dloss'].hear(data[0]))}")
    print("step" + "".join(f"{name + ' loss':>14}{'its ms':>9}" for name in trainees))
    for step in range(args.steps):
        batch = [data[(step * args.batch + i) % len(data)] for i in range(args.batch)]
        results = [trainee.step(batch) for trainee in trainees.values()]
        print(f"{step + 1:4}" + "".join(f"{a:14.5f}{ms:9.1f}" for a, ms in results), flush=True)
    for name, trainee in trainees.items():
        print(f"{data[0].name} after {name}: {processor.decode(trainee.hear(data[0]))}")


if __name__ == "__main__":
    main()
