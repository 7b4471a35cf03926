"""Fine-tune wav2vec2 on your recordings, with dloss's CTC and with PyTorch's side by side.

The folder holds PCM WAV files, each with its transcript beside it: a.wav and a.txt.
"""

import argparse
import time
import wave
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.signal import resample_poly
from torch import Tensor
from transformers import AutoModelForCTC, AutoProcessor

from examples.race import LIBRARIES


class Utterance(NamedTuple):
    name: str
    sound: Tensor
    labels: Tensor


def read_sound(path: Path, rate: int) -> np.ndarray:
    """In one channel, at `rate` samples a second."""
    with wave.open(str(path)) as file:
        channels, width, own_rate, frames, *_ = file.getparams()
        raw = np.frombuffer(file.readframes(frames), np.uint8)
    raw = raw[: len(raw) - len(raw) % (channels * width)].reshape(-1, width)
    wide = np.zeros((len(raw), 4), np.uint8)  # A sample fills the high bytes of an int32.
    wide[:, 4 - width :] = raw ^ 0x80 if width == 1 else raw
    sound = wide.view("<i4").reshape(-1, channels).mean(1) / 2**31
    if len(sound) < own_rate // 4:
        raise ValueError("it is shorter than a quarter of a second")
    return resample_poly(sound, rate, own_rate).astype(np.float32)


def read_labels(path: Path, tokenizer: Any) -> list[int]:
    """In whichever case the model spells, and without the characters that it lacks."""
    text, unknown = " ".join(path.read_text("utf-8-sig").split()), tokenizer.unk_token_id
    spellings = (tokenizer(each).input_ids for each in (text, text.upper(), text.lower()))
    labels = min(spellings, key=lambda ids: ids.count(unknown))
    return [i for i in labels if i not in (unknown, tokenizer.pad_token_id)]


def read_folder(parser: argparse.ArgumentParser, folder: Path, processor: Any) -> list[Utterance]:
    found, rate = [], processor.feature_extractor.sampling_rate
    for path in sorted(p for p in folder.glob("*") if p.suffix.lower() == ".wav"):
        try:
            labels = read_labels(path.with_suffix(".txt"), processor.tokenizer)
            sound = processor.feature_extractor(read_sound(path, rate), sampling_rate=rate)
        except (OSError, EOFError, ValueError, wave.Error) as error:
            parser.error(f"cannot use {path}: {str(error) or 'it ends too soon'}")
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
        loss = self.ctc_loss(log_probs, torch.cat(labels), *lengths, blank, zero_infinity=True)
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
