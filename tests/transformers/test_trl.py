"""TRL's trainers take the same steps and log the same metrics on dloss's statistics."""

import functools
import inspect
import random

import huggingface_hub.constants
import peft
import pytest
import torch
import trl
from datasets import Dataset
from trl.kernels import ChunkedLogProbFunction
from trl.trainer import distillation_trainer, utils

from dloss.doctor import peak_mib
from dloss.transformers import NotFusedWarning, patch_trl, unpatch_trl
from tests.marks import quick_only
from tests.transformers.models import (
    BATCH,
    CLASS_COUNT,
    LENGTH,
    assert_close,
    batch,
    gradients,
    no_logits,
    tiny,
    tokenizer,
    with_z_loss,
)

OUTPUTS = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
MODELS = dict(
    phi={},
    cohere=dict(logit_scale=0.3),
    gemma2=dict(final_logit_softcapping=3.0),
)


@pytest.fixture(autouse=True)
def stock_afterwards(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield
    unpatch_trl()


def patch_strictly(monkeypatch):
    """From here on, TRL's own heads fail if they run."""
    patch_trl()
    monkeypatch.setattr(ChunkedLogProbFunction, "apply", None)
    monkeypatch.setattr(distillation_trainer, "ChunkedDivergenceFunction", None)


def rows(*columns):
    draw = random.Random(0)

    def words():
        return "".join(f" w{draw.randrange(2, CLASS_COUNT)}" for _ in range(draw.randint(2, 8)))

    return Dataset.from_list([{name: words() for name in columns} for _ in range(8)])


def reward(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def train(kind, folder, adapter=None, compute_loss_func=None, **options):
    """The logs of two steps and an evaluation, and how far each parameter moved."""
    pair = ["chosen", "rejected"]
    columns = dict(SFT=["completion"], DPO=pair, KTO=pair).get(kind, [])
    data, extras = rows("prompt", *columns), {}
    if kind == "Distillation":
        options |= dict(max_completion_length=5)
        extras = dict(teacher_model=tiny("cohere", num_hidden_layers=1, **MODELS["cohere"]))
    if kind in ("GRPO", "RLOO"):
        options |= dict(num_generations=2, max_completion_length=5)
        extras = dict(reward_funcs=reward)
    if compute_loss_func:
        extras = dict(compute_loss_func=compute_loss_func)
    arguments = getattr(trl, f"{kind}Config")(
        str(folder / "out"),
        **dict(use_cpu=True, bf16=False, disable_tqdm=True, logging_steps=1, save_strategy="no")
        | dict(per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2)
        | dict(optim="sgd", learning_rate=0.1)
        | options,
    )
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        str(folder),
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        peft_config=adapter and peft.LoraConfig(**adapter),
        **extras,
    )
    start = [p.detach().clone() for p in trainer.model.parameters()]
    trainer.train()
    trainer.evaluate()
    logs = {
        (i, name): value
        for i, entry in enumerate(trainer.state.log_history)
        for name, value in entry.items()
        if not any(word in name for word in ("time", "second", "perf", "mfu"))
    }
    return logs, [p - q for p, q in zip(trainer.model.parameters(), start, strict=True)]


TRAININGS = {
    "sft": ("SFT", "phi", {}),
    "sft, bfloat16": ("SFT", "cohere", dict(bf16=True)),
    "sft, dft": ("SFT", "gemma2", dict(loss_type="dft")),
    "sft, lora": ("SFT", "phi", dict(adapter=dict(init_lora_weights=False))),
    "sft, smoothed": ("SFT", "phi", dict(label_smoothing_factor=0.1)),
    "sft, own loss": ("SFT", "gemma2", dict(compute_loss_func=with_z_loss)),
    "dpo, capped": ("DPO", "gemma2", {}),
    "dpo": ("DPO", "phi", {}),
    "dpo, weighted": ("DPO", "cohere", dict(use_weighting=True, ld_alpha=0.5)),
    "grpo": ("GRPO", "phi", dict(temperature=0.7, beta=0.1, entropy_coef=0.05)),
    "grpo, capped": ("GRPO", "gemma2", dict(temperature=1.3, top_entropy_quantile=0.5)),
    "kto": ("KTO", "phi", {}),
    "rloo": ("RLOO", "phi", {}),
    "distillation": ("Distillation", "gemma2", dict(beta=0.3, temperature=0.7)),
}


@pytest.mark.parametrize(
    "name", quick_only(TRAININGS, ["sft, smoothed", "dpo", "grpo", "distillation"])
)
def test_trainers(name, tmp_path, monkeypatch):
    kind, family, options = TRAININGS[name]
    tiny(family, num_hidden_layers=1, **MODELS[family]).save_pretrained(tmp_path)
    expected_logs, expected = train(kind, tmp_path, **options)
    patch_strictly(monkeypatch)
    with no_logits():
        logs, moves = train(kind, tmp_path, **options)
    tolerance = 0.05 if options.get("bf16") else 1e-3
    assert {(0, "loss"), (0, "entropy"), (0, "grad_norm")} <= logs.keys()
    assert logs == pytest.approx(expected_logs, rel=tolerance, abs=1e-5)
    assert_close(moves, expected, tolerance)


def statistics(model, **inputs):
    """Every field of the head's output, and the gradients of a random mix of them."""
    model.zero_grad()
    inputs = batch() | inputs
    with torch.no_grad():  # Some labels are the likeliest tokens.
        inputs["labels"][0, 1:] = model(inputs["input_ids"]).logits[0, :-1].argmax(-1)
    fields = [a.float() for a in model(**inputs, fused_lm_head=True).values()]
    torch.manual_seed(0)
    sum((a * torch.randn_like(a)).sum() for a in fields).backward()
    return [*fields, *gradients(model)]


@pytest.mark.parametrize("family", MODELS)
def test_every_statistic(family, monkeypatch):
    model = tiny(family, **MODELS[family])
    utils.add_fused_lm_head(model, temperature=0.7, outputs=OUTPUTS)
    expected = statistics(model)
    patch_strictly(monkeypatch)
    assert_close(statistics(model), expected)


def test_a_batch_with_no_labels_left(monkeypatch):
    model = tiny()
    utils.add_fused_lm_head(model, outputs=OUTPUTS)
    patch_strictly(monkeypatch)
    labels = torch.full((BATCH, LENGTH), -100)
    loss = model(**batch() | dict(labels=labels), fused_lm_head=True).loss
    loss.backward()
    assert loss == 0 and not any(g.any() for g in gradients(model))


def test_the_logits_are_never_held():
    classes, shape = 50_000, (32, 128)
    model, ids = tiny(vocab_size=classes), torch.randint(classes, shape)
    utils.add_fused_lm_head(model, outputs=OUTPUTS)
    patch_trl()
    model(**batch(), fused_lm_head=True).loss.backward()
    used = peak_mib(lambda: model(ids, labels=ids, fused_lm_head=True).loss.backward())
    if used is None:
        pytest.skip("this system has no resettable peak of memory")
    assert used < 0.5 * ids.numel() * classes * 4 / 2**20


def test_what_dloss_cannot_supply_is_left_to_trl():
    model = tiny("cohere", logit_scale=-0.3)
    utils.add_fused_lm_head(model, outputs=OUTPUTS)
    expected = statistics(model)
    patch_trl()
    with pytest.warns(NotFusedWarning, match="not positive"):
        assert_close(statistics(model), expected)


def skip_without_vocab_size():
    if "vocab_size" not in inspect.signature(ChunkedLogProbFunction.forward).parameters:
        pytest.skip("TRL 1.20 scores every row of a head")


@pytest.mark.parametrize("family", ["phi", "gemma2"])
def test_a_padded_head(family, monkeypatch):
    skip_without_vocab_size()
    model = tiny(family, **MODELS[family])
    model.resize_token_embeddings(CLASS_COUNT + 9, mean_resizing=False)
    model.config.unpadded_vocab_size = CLASS_COUNT
    utils.add_fused_lm_head(model, outputs=OUTPUTS)
    expected = statistics(model)
    patch_strictly(monkeypatch)
    assert_close(statistics(model), expected)


def distil(beta, dtype=torch.float32, share=0.7, **options):
    """The three results and the student's gradients. A `share` of the tokens is scored."""
    torch.manual_seed(0)
    shapes = (BATCH, LENGTH, 5), (BATCH, LENGTH, 7), (CLASS_COUNT, 5), (CLASS_COUNT, 7)
    arrays = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    mask = (torch.rand(BATCH, LENGTH) < share).long()
    loss, *sums = distillation_trainer._chunked_divergence_loss(*arrays, mask, beta, **options)
    loss.backward(torch.tensor(-1.7))
    assert arrays[1].grad is None and arrays[3].grad is None
    return [loss.detach(), sums[0], sums[1].float(), arrays[0].grad, arrays[2].grad]


@pytest.mark.parametrize(
    ("beta", "options"),
    [
        (0.0, dict(num_items_in_batch=torch.tensor(50), temperature=2.0)),
        (1.0, dict(student_lm_head_bias=torch.linspace(-3, 3, CLASS_COUNT))),
        (0.5, dict(dtype=torch.bfloat16)),
        (0.5, dict(vocab_size=100)),
    ],
)
def test_the_distillation_head(beta, options, monkeypatch):
    if "vocab_size" in options:
        skip_without_vocab_size()
    expected = distil(beta, **options)
    patch_strictly(monkeypatch)
    assert_close(distil(beta, **options), expected, 0.02 if "dtype" in options else 1e-4)
    assert not any(a.any() for a in distil(beta, share=0, **options))


def test_a_close_student_keeps_its_gradient_under_autocast(monkeypatch):
    torch.manual_seed(0)
    x, weight = torch.randn(1, 8, 32).bfloat16(), torch.randn(CLASS_COUNT, 32).bfloat16()
    teacher, x = x + 0.01 * torch.randn_like(x), x.requires_grad_()
    logits = [a.double() @ weight.double().T for a in (x, teacher)]
    true = torch.kl_div(*(a.log_softmax(-1) for a in logits), log_target=True).sum(-1).mean()
    patch_strictly(monkeypatch)
    with torch.autocast("cpu"):
        loss, *_ = distillation_trainer._chunked_divergence_loss(
            x, teacher, weight, weight, torch.ones(1, 8), 0.0
        )
    assert loss.item() == pytest.approx(true.item(), rel=1e-3)
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(true, x), 0.01)


def test_a_beta_that_dloss_lacks_is_left_to_trl():
    expected = distil(1e-7)
    patch_trl()
    with pytest.warns(NotFusedWarning, match="beta is 1e-07"):
        assert_close(distil(1e-7), expected)


def test_a_later_release_may_add_an_argument_and_a_result(monkeypatch):
    known = inspect.signature(ChunkedLogProbFunction.forward)
    boost = inspect.Parameter("boost", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=0.0)
    count, calls = len(known.parameters) - 1, []

    class Later:
        def forward(): ...

        forward.__signature__ = known.replace(parameters=[*known.parameters.values(), boost])

        def apply(*args):
            calls.append(args[count])
            results = ChunkedLogProbFunction.apply(*args[:count])
            return *results, results[0] + args[count] if args[count] else None

    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", Later)
    patch_trl()
    calls.clear()
    torch.manual_seed(0)
    x, weight, targets = torch.randn(4, 3), torch.randn(5, 3), torch.arange(4)
    args = (x, weight, None, targets, 1.0, 8, None, 1.0, OUTPUTS, None, None, None)[:count]
    true = (x @ weight.T).log_softmax(1)[targets, targets]
    log_probs, *_, boosted = results = utils._ChunkedLogProbFunction.apply(*args, 0.0)
    torch.testing.assert_close(log_probs, true)
    assert len(results) == 7 and boosted is None and not calls
    with pytest.warns(NotFusedWarning, match="its argument boost"):
        torch.testing.assert_close(utils._ChunkedLogProbFunction.apply(*args, 2.0)[-1], true + 2)
    unpatch_trl()


def test_a_distillation_head_that_differs_stops_no_other_trainer(monkeypatch):
    stock = distillation_trainer._chunked_divergence_loss

    @functools.wraps(stock)
    def doubled(*args):
        loss, *sums = stock(*args)
        return 2 * loss, *sums

    monkeypatch.setattr(distillation_trainer, "_chunked_divergence_loss", doubled)
    with pytest.warns(NotFusedWarning, match="DistillationTrainer"):
        patch_trl()
    assert distillation_trainer._chunked_divergence_loss is doubled
    assert utils._ChunkedLogProbFunction is not ChunkedLogProbFunction


def test_unpatching_leaves_no_trace():
    before, state = vars(utils) | vars(distillation_trainer), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        patch_trl()
        patch_trl()
    assert vars(utils) | vars(distillation_trainer) != before and torch.equal(
        torch.get_rng_state(), state
    )
    unpatch_trl()
    unpatch_trl()
    assert vars(utils) | vars(distillation_trainer) == before


class Renamed(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, hidden, weight, bias, targets, inverse_temperature, *rest):
        raise AssertionError


class Reordered(ChunkedLogProbFunction):
    @staticmethod
    def apply(*args):
        log_probs, entropy, *rest = ChunkedLogProbFunction.apply(*args)
        return entropy, log_probs, *rest


class CappedLater(ChunkedLogProbFunction):
    @staticmethod
    def apply(*args):
        cap = args[6] and args[6] * args[4]
        return ChunkedLogProbFunction.apply(*args[:6], cap, *args[7:])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("add_fused_lm_head", None),
        ("add_fused_lm_head", inspect.getsource),
        ("_ChunkedLogProbFunction", None),
        ("_ChunkedLogProbFunction", Renamed),
        ("_ChunkedLogProbFunction", Reordered),
        ("_ChunkedLogProbFunction", CappedLater),
    ],
)
def test_a_release_that_differs_is_refused_and_left_alone(monkeypatch, name, value):
    monkeypatch.delattr(utils, name) if value is None else monkeypatch.setattr(utils, name, value)
    before = dict(vars(utils))
    with pytest.raises(RuntimeError, match=f"cannot patch TRL {trl.__version__}"):
        patch_trl()
    assert vars(utils) == before
