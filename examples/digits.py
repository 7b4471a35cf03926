"""Classify scikit-learn's digits: with dropout, by distillation, and one against all."""

import argparse
from functools import partial

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import dloss.torch as L
from examples.race import LIBRARIES, Entry, race

DROPOUT = {"dloss": L.Dropout, "PyTorch": nn.Dropout}
TEMPERATURE = 3.0


def network(library: str, width: int, p: float) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), DROPOUT[library](p), nn.Linear(width, 10))


def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> str:
    return f"held-out accuracy {(model(images).argmax(1) == labels).float().mean():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    train = partial(race, steps=max(1, parser.parse_args().steps), rate=0.01)

    pixels, digits = load_digits(return_X_y=True)
    split = train_test_split((pixels / 16).astype("float32"), digits, random_state=0)
    x, test_x, y, test_y = map(torch.from_numpy, split)
    score = partial(accuracy, images=test_x, labels=test_y)

    def classifier(library: str) -> Entry:
        model, ops = network(library, 256, 0.3), LIBRARIES[library]
        return Entry(model, lambda _: ops.cross_entropy(model(x), y), partial(score, model))

    teachers = train("Digits, dropout and cross entropy", classifier)

    def student(library: str) -> Entry:
        model, ops = network(library, 32, 0.05), LIBRARIES[library]
        soft = (teachers[library](x) / TEMPERATURE).softmax(1).detach()

        def loss(_: int) -> Tensor:
            return ops.kl_div((model(x) / TEMPERATURE).log_softmax(1), soft, reduction="batchmean")

        return Entry(model, loss, partial(score, model))

    train("Digits, a student distilled with KL", student)

    def one_against_all(library: str) -> Entry:
        model, hot = network(library, 256, 0.3), nn.functional.one_hot(y).float()
        bce = LIBRARIES[library].binary_cross_entropy_with_logits
        return Entry(model, lambda _: bce(model(x), hot), partial(score, model))

    train("Digits, one against all with BCE", one_against_all)


if __name__ == "__main__":
    main()
