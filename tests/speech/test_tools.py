"""The checker's definition of CTC, and the example on a tiny local model."""

import json
import re
import sys
import wave

import numpy as np
import pytest
import torch

import dloss.torch as L
from dloss.testing import check_gradients


def test_the_checker_finds_pytorchs_fault():
    report = check_gradients(torch.nn.functional.ctc_loss, like="ctc_loss")
    assert [(f.subject, f.cause) for f in report.findings] == [
        ("gradient of log_probs", "wrong formula")
    ]


def test_the_checker_passes_ours_and_finds_a_lost_repeat():
    def merging(log_probs, targets, input_lengths, target_lengths):
        """It spells "ab" for "aab"."""
        rows = [y[:n].unique_consecutive() for y, n in zip(targets, target_lengths, strict=True)]
        return L.ctc_loss(log_probs, torch.cat(rows), input_lengths, list(map(len, rows)))

    assert check_gradients(L.ctc_loss, like="ctc_loss", strict=True).ok
    report = check_gradients(merging, like="ctc_loss", framework="torch")
    assert report.findings[0].subject == "value"


def write_sound(path, channels, width, rate):
    tone = np.sin(np.arange(rate // 2) * (2 * np.pi * 300 / rate)).repeat(channels)
    raw = (tone * 2**30).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes((raw ^ 0x80 if width == 1 else raw).tobytes())


def test_sweep_of_the_example(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    from examples import speech

    (vocabulary := tmp_path / "vocab.json").write_text(
        json.dumps({c: i for i, c in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC"])})
    )
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(vocabulary)
    transformers.Wav2Vec2Processor(*parts).save_pretrained(tmp_path)
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, conv_dim=[8] * 7)
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=8, num_hidden_layers=1, **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    for i, form in enumerate([(1, 2, 16000), (2, 3, 44100), (1, 1, 8000)]):
        write_sound(tmp_path / f"{i}.wav", *form)
        (tmp_path / f"{i}.txt").write_text("A cab,\r\nabba!", "utf-8-sig")
        sound = speech.read_sound(tmp_path / f"{i}.wav", 16000)[100:7900]
        assert (
            abs(sound - np.sin(np.arange(100, 7900) * (2 * np.pi * 300 / 16000)) / 2).max() < 0.02
        )

    options = "--model", str(tmp_path), "--rate", "0.01"
    monkeypatch.setattr(sys, "argv", ["speech", str(tmp_path), *options])
    speech.main()
    rows = np.array(re.findall(r"(?m)^ +\d +(\S+) +\S+ +(\S+)", capsys.readouterr().out), float)
    assert len(rows) == 6 and rows[-1, 0] < 0.9 * rows[0, 0]
    np.testing.assert_allclose(*rows.T, 1e-3)
    (tmp_path / "1.txt").unlink()
    with pytest.raises(SystemExit):
        speech.main()
    assert "1.txt" in capsys.readouterr().err
