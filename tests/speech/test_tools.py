"""The checker's definition of CTC, and Wav2Vec2ForCTC and the example on a tiny local model."""

import json
import re
import sys
import wave

import numpy as np
import pytest
import torch
from scipy.io import wavfile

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


def tone(count, rate):
    return np.sin(np.arange(count) * (2 * np.pi * 300 / rate)) / 2


def write_sound(path, channels, width, rate):
    sound = tone(rate // 2, rate).repeat(channels)
    if width == "float":
        return wavfile.write(path, rate, np.float32(sound).reshape(-1, channels))
    raw = (sound * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :]
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes((raw ^ 0x80 if width == 1 else raw).tobytes())


@pytest.fixture
def folder(tmp_path):
    """It holds a model."""
    transformers = pytest.importorskip("transformers")
    (vocabulary := tmp_path / "vocab.json").write_text(
        json.dumps({c: i for i, c in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|ABC'"])})
    )
    parts = transformers.Wav2Vec2FeatureExtractor(), transformers.Wav2Vec2CTCTokenizer(vocabulary)
    transformers.Wav2Vec2Processor(*parts).save_pretrained(tmp_path)
    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, conv_dim=[8] * 7)
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(vocab_size=9, num_hidden_layers=1, **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(tmp_path)
    return tmp_path


def run_example(folder, monkeypatch):
    from examples import speech

    options = "--model", str(folder), "--rate", "0.01"
    monkeypatch.setattr(sys, "argv", ["speech", str(folder), *options])
    speech.main()


@pytest.mark.exhaustive
def test_sweep_of_recordings(folder, monkeypatch, capsys):
    from examples import speech

    tokenizer = speech.AutoProcessor.from_pretrained(folder).tokenizer
    forms = (1, 2, 16000), (2, 3, 44100), (1, 1, 8000), (2, "float", 48000), (6, 4, 22050)
    for i, form in enumerate(forms):
        sound, text = folder / f"{i}.wav", folder / f"{i}.txt"
        write_sound(sound, *form)
        text.write_text("À cab’b - a,\r\nab-ba!\r\n", ["utf-8", "utf-8-sig"][i % 2])
        assert abs(speech.read_sound(sound, 16000) - tone(8000, 16000))[100:-100].max() < 0.02
        assert speech.read_labels(text, tokenizer) == tokenizer("A CAB'B A AB BA").input_ids
    (folder / "._0.wav").write_text("macOS")
    run_example(folder, monkeypatch)
    rows = np.array(re.findall(r"(?m)^ +\d +(\S+) +\S+ +(\S+)", capsys.readouterr().out), float)
    assert len(rows) == 6 and rows[-1, 0] < 0.9 * rows[0, 0]
    np.testing.assert_allclose(*rows.T, 1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (None, None, r"No such file.*a\.txt"),
        (b"a 4", None, "a.txt has '4', which the model cannot spell"),
        (b"\xe0 b", None, "a.txt is not UTF-8"),
        (b"ab" * 20, None, "a.wav has more letters than its sound has frames"),
        (b"a", 30, "a.wav: it ends too soon"),
        (b"a", 1000, "a.wav: it lasts 0.03 seconds"),
    ],
)
def test_sweep_of_unusable_recordings(folder, monkeypatch, capsys, text, size, message):
    write_sound(sound := folder / "a.wav", 1, 2, 16000)
    sound.write_bytes(sound.read_bytes()[:size])
    if text:
        (folder / "a.txt").write_bytes(text)
    with pytest.raises(SystemExit) as raised:
        run_example(folder, monkeypatch)
    assert re.search(message, capsys.readouterr().err + str(raised.value))


@pytest.mark.exhaustive
@pytest.mark.parametrize("autocast", [False, True])
def test_sweep_inside_wav2vec2(folder, monkeypatch, autocast):
    from transformers import Wav2Vec2ForCTC

    model, sounds = Wav2Vec2ForCTC.from_pretrained(folder), torch.randn(3, 6000)
    mask = torch.arange(6000) < torch.tensor([[6000], [4000], [5000]])
    labels = torch.tensor([[5, 5, 4, 6], [7, 6, -100, -100], [-100] * 4])

    def step():
        with torch.autocast("cpu", enabled=autocast):
            loss = model(sounds, mask.long(), labels=labels).loss
        return loss, *torch.autograd.grad(loss, model.lm_head.weight)

    expected = step()
    monkeypatch.setattr(torch.nn.functional, "ctc_loss", L.ctc_loss)
    found = step()
    assert "Dloss" in found[0].grad_fn.name()
    atol = (1e-2 if autocast else 1e-5) * expected[1].abs().max()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=atol)
