"""Distil gpt2 into distilgpt2 on a text, without holding either model's logits."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import dloss.torch as L
from examples.text import add_text_argument
from examples.tokens import make_parser, token_batches

DIVERGENCES = "forward_kl", "reverse_kl", "jensen_shannon"


def features(model: PreTrainedModel, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The two factors of the model's logits: its last hidden states and its head's weight."""
    hidden = model.base_model(ids, use_cache=False).last_hidden_state
    return hidden, model.get_output_embeddings().weight


@torch.no_grad()
def load(source: str, sample: torch.Tensor) -> PreTrainedModel:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if not torch.allclose(F.linear(*features(model, sample)), model(sample).logits, atol=1e-4):
        raise ValueError(f"{source} has a bias, scale or softcap, which this example leaves out")
    return model


@torch.no_grad()
def report(
    when: str, student: PreTrainedModel, teacher: PreTrainedModel, ids: torch.Tensor
) -> None:
    ours, theirs = (features(model.eval(), ids[:, :-1]) for model in (student, teacher))
    mine, taught = (L.linear_log_probs(*factors, ids[:, 1:]) for factors in (ours, theirs))
    print(
        f"{when}, held out: KL from the teacher {L.linear_distillation_loss(*ours, *theirs):.4f}, "
        f"same likeliest token {(mine.argmax == taught.argmax).float().mean():.1%}, "
        f"loss {-mine.log_prob.mean():.4f} (teacher {-taught.log_prob.mean():.4f})"
    )


def main() -> None:
    parser = make_parser(__doc__)
    add_text_argument(parser)
    parser.add_argument("--teacher", default="openai-community/gpt2", help="with the same tokens")
    parser.add_argument("--divergence", choices=DIVERGENCES, default=DIVERGENCES[0])
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--save", type=Path, help="a new folder for the student")
    args = parser.parse_args()
    if args.save and args.save.exists():
        parser.error(f"--save must name a new folder, but {args.save} exists")
    if not args.temperature > 0:
        parser.error(f"--temperature must be above 0, got {args.temperature}")
    batches, held = token_batches(parser, args)
    try:
        sources = args.model, args.teacher
        tokenizer, teachers = (AutoTokenizer.from_pretrained(source) for source in sources)
        if tokenizer.get_vocab() != teachers.get_vocab():
            raise ValueError(f"{args.model} and {args.teacher} have different tokens")
        student, teacher = (load(source, held[:1, :2]) for source in sources)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    teacher.requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), args.rate, fused=True)
    report("before", student, teacher, held)
    student.train()
    torch.manual_seed(0)
    for step, ids in enumerate(batches, 1):
        start = time.perf_counter()
        loss = L.linear_distillation_loss(
            *features(student, ids),
            *features(teacher, ids),
            divergence=args.divergence,
            temperature=args.temperature,
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: {loss.item():.4f}, {time.perf_counter() - start:.2f} s", flush=True)
    report("after", student, teacher, held)
    if args.save:
        student.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
