"""`dloss.report` and `dloss run`."""

import os
import signal
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dloss
import dloss.jax
import dloss.torch as L


@pytest.fixture(autouse=True)
def _from_zero():
    dloss.report(reset=True)


@dloss.pointwise
def cubed(xp, x):
    return x * x * x


def test_each_call_counts_once_with_the_largest_shape():
    for rows in 2, 8, 8, 8, 4:
        z = torch.randn(rows, 5, requires_grad=True)
        L.cross_entropy(L.dropout(z), torch.zeros(rows).long()).backward()
    dloss.value_and_grad(cubed)(np.ones(3))
    with dloss.backend("formula"):
        cubed(torch.ones(7))
    dloss.jax.nll_loss(jax.numpy.ones((2, 3)), np.arange(2))
    assert dloss.report(reset=True).operators == [
        ("cross_entropy", "cpu", 5, (8, 5)),
        ("cubed", "cpu", 1, (3,)),
        ("cubed", "formula", 1, (7,)),
        ("dropout", "cpu", 5, (8, 5)),
        ("nll_loss", "cpu", 1, (2, 3)),
    ]
    assert str(dloss.report()) == "dloss has not been called"
    L.cross_entropy(z, torch.zeros(4).long())
    assert dloss.report().operators == [("cross_entropy", "cpu", 1, (4, 5))]


def test_a_compiled_step_counts_at_each_run():
    step = torch.compile(lambda x: cubed(x + 1), backend="aot_eager", fullgraph=True)
    for _ in range(3):
        step(torch.ones(4, requires_grad=True)).backward()
    assert dloss.report().operators == [("cubed", "cpu", 3, (4,))]


@pytest.mark.filterwarnings("ignore::dloss.torch.NotFusedWarning")
def test_a_head_tells_what_was_fused_and_which_line_was_not():
    head, x = L.defer(torch.nn.Linear(4, 4096)), torch.randn(256, 4)
    for step in range(3):
        F.cross_entropy(z := head(x), torch.arange(256)).backward()
        line = step and (z.cumsum(1), sys._getframe().f_lineno)[1]
    found = dloss.report()
    assert found.operators == [("cross_entropy", "deferred", 3, (256, 4096))]
    assert found.heads == [("Linear 4→4096", 3, 1, 4 * 2**20)]
    assert found.fallbacks == [
        ("Linear 4→4096", 2, f"{__file__}:{line}", "they are read by cumsum")
    ]
    assert "Linear 4→4096      3      1                      4\n" in str(found)


def test_a_linear_loss_avoids_its_logits_only_in_several_chunks():
    x, w, labels = np.ones((8, 2)), np.ones((6, 2)), np.zeros(8, int)
    for size in 4, 8:
        dloss.linear_cross_entropy(x, w, labels, chunk_size=size)
    assert dloss.report().heads == [("linear_cross_entropy 2→6", 2, 2, 8 * 6 * 8)]


def run(folder, code, *args, launcher=(), **environment):
    (folder / "train.py").write_text(textwrap.dedent(code))
    return subprocess.run(
        [sys.executable, *launcher, "-m", "dloss", "run", *(args or ["train.py"])],
        cwd=folder, env=os.environ | environment, input="typed", text=True, capture_output=True,
    )  # fmt: skip


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_a_script_sees_what_python_shows_it(program, tmp_path):
    code = """
        import os, sys
        print(__name__, sys.argv, sys.path, input(), getattr(sys, "customized", None))
        print(sorted({name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names))
        sys.exit(7)
    """
    (own := tmp_path / "site").mkdir()
    (own / "sitecustomize.py").write_text("import sys; sys.customized = True")
    environment = {"PYTHONPATH": os.pathsep.join([str(own), *sys.path])}
    args = [*program, "--help", "-m", "a b", "--"]
    ours = run(tmp_path, code, *args, **environment)
    plain = subprocess.run(
        [sys.executable, *args],
        cwd=tmp_path, env=os.environ | environment, input="typed", text=True, capture_output=True,
    )  # fmt: skip
    assert (ours.returncode, ours.stdout) == (7, plain.stdout) and "typed True" in ours.stdout
    assert ours.stderr.strip() == "dloss has not been called"


def test_signals_ranks_and_misuse(tmp_path):
    killed = run(tmp_path, "import signal; signal.raise_signal(signal.SIGTERM)")
    assert killed.returncode == -signal.SIGTERM
    assert run(tmp_path, "", RANK="1").stderr == ""
    assert run(tmp_path, "", "--no-patch", "-u", "-c", "print('-I')").stdout == "-I\n"
    for args in ["--no-patch"], ["-uI", "train.py"], ["--patch", "train.py"]:
        assert run(tmp_path, "", *args).returncode == 2


TRAIN = """
    {}
    import sys, torch
    torch.nn.CrossEntropyLoss()(torch.randn(512, 512), torch.arange(512))
    assert not {{"transformers", "jax", "triton", "torch._dynamo"}} & sys.modules.keys()
"""


@pytest.mark.parametrize("first", ["", "import dloss.torch"])
def test_pytorch_is_enabled(first, tmp_path):
    done = run(tmp_path, TRAIN.format(first))
    assert not done.returncode and not done.stdout, done.stderr
    assert done.stderr.split()[-4:] == ["cross_entropy", "cpu", "1", "512×512"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29571",
        "accelerate.commands.launch --cpu --num_processes 1",
    ],
)
def test_launchers(launcher, tmp_path):
    done = run(tmp_path, TRAIN.format(""), launcher=["-m", *launcher.split()])
    assert not done.returncode and done.stderr.count("512×512") == 1, done.stderr


def test_language_models_are_patched_as_they_are_built(tmp_path):
    code = """
        import sys, warnings, torch
        from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

        config = GPT2Config(n_layer=1, n_embd=24, vocab_size=1024)
        GPT2LMHeadModel(config).save_pretrained("model")
        model, ids = GPT2LMHeadModel.from_pretrained("model"), torch.randint(1024, (4, 64))
        GPT2Model(config)(ids)
        with warnings.catch_warnings(record=True) as said:
            model(ids, labels=ids).loss.backward()
            model(ids, labels=ids).logits.sort()
            model.generate(ids, max_new_tokens=2)
        assert "trl" not in sys.modules and not [w for w in said if "dloss" in str(w.message)]
    """
    done = run(tmp_path, code)
    assert not done.returncode, done.stderr
    lines = [" ".join(line.split()) for line in done.stderr.splitlines()]
    assert "GPT2LMHeadModel 2 1 1" in lines
    assert f"GPT2LMHeadModel 1 {tmp_path / 'train.py'}:11 they are read by sort" in lines
