"""Tiny random models of any family, and the comparison of a patched one with its stock twin."""

import contextlib
import copy
import inspect
import math

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers.models.auto import modeling_auto

from dloss.transformers import patch
from tests.deferred.twins import in_small_chunks

CLASS_COUNT, BATCH, LENGTH = 131, 3, 11  # primes that no other size in a model equals
FEW = 8  # tokens
KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "vision": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# A causal family goes by its model type, such as "bert", and any other as in "masked/bert".
CLASSES = {
    f"{kind}/{family}".removeprefix("causal/"): name
    for kind, names in KINDS.items()
    for family, name in names.items()
}


def _sizes():
    groups = {
        CLASS_COUNT: "vocab_size vocab_size_per_layer_input entity_vocab_size",
        64: "max_position_embeddings n_positions max_target_positions max_seq_len mamba_d_ssm",
        48: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim dff d_inner dim_ff "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size d_ff hidden_dim",
        32: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim lru_width "
        "embedding_dim attention_hidden_size input_embedding_size output_embedding_size dim "
        "out_hidden_size text_hidden_size audio_hidden_size embed_dim d_latents image_size",
        20: "max_source_positions",
        16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "kv_lora_rank q_lora_rank o_lora_rank expert_ffn_hidden_size mamba_d_head "
        "moe_shared_expert_intermediate_size",
        8: "head_dim v_head_dim dim_head d_head global_head_dim linear_key_head_dim chunk_size "
        "linear_value_head_dim state_size mamba_d_state ssm_state_size mamba_chunk_size "
        "hidden_size_per_layer_input index_head_dim swa_head_dim mamba_head_dim kv_channels "
        "d_kv",
        4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
        "encoder_attention_heads num_key_value_heads num_experts num_local_experts "
        "n_routed_experts moe_num_experts qk_rope_head_dim qk_nope_head_dim rotary_dim "
        "linear_num_key_heads linear_num_value_heads mamba_n_heads mamba_num_heads index_n_heads",
        2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
        "num_experts_per_tok moe_k moe_topk num_encoder_layers num_decoder_layers depth",
        1: "n_group topk_group n_groups bos_token_id eos_token_id decoder_start_token_id",
        0: "pad_token_id num_kv_shared_layers",
    }
    return {name: size for size, names in groups.items() for name in names.split()}


SIZES = _sizes()


def shrink(config_class, decoder=True, **options):
    known = inspect.signature(config_class).parameters
    sizes = {name: size for name, size in SIZES.items() if name in known}
    for name in config_class.sub_configs:
        if isinstance(part := getattr(config_class(), name, None), transformers.PreTrainedConfig):
            sizes[name] = shrink(type(part), decoder, **options.pop(name, {})).to_dict()
    if decoder and "is_decoder" in known:
        sizes["is_decoder"] = True
    config = config_class(**sizes | options)
    if not hasattr(config, "pad_token_id"):  # transformers 5.0's Phi reads it, but lacks it.
        config.pad_token_id = None
    if config.is_encoder_decoder and not hasattr(config, "decoder_start_token_id"):
        config.decoder_start_token_id = 1
    return config


def tiny(family="llama", **options):
    """A model in training mode, whose logits are large enough for a softcap to bend them."""
    model_class = getattr(transformers, CLASSES[family])
    config = shrink(model_class.config_class, "/" not in family, **options)
    with torch.device("meta"):
        count = sum(p.numel() for p in model_class(copy.deepcopy(config)).parameters())
    if count > 3e7:
        raise ValueError(f"{family} still has {count} parameters")
    torch.manual_seed(0)
    model = model_class(config)
    with torch.no_grad():
        if isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
            for parameter in head.parameters():
                parameter.normal_(std=0.5)
    return model.train()


def tokenizer(prefix="w"):
    """Its words are w0, w1 and so on."""
    words = Tokenizer(models.WordLevel({f"{prefix}{i}": i for i in range(CLASS_COUNT)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {
        name: AddedToken(f"{prefix}{i}", single_word=True)
        for i, name in enumerate(["pad_token", "eos_token"])
    }
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=64, **special
    )


def twins(family="llama", always=False, **options):
    stock = tiny(family, **options)
    return patch(copy.deepcopy(stock), always=always), stock


def batch(seed=0, size=BATCH):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(2, CLASS_COUNT, (2, size, LENGTH), generator=generator)
    ignored = torch.rand(ids.shape, generator=generator) < 0.3
    return dict(input_ids=ids, labels=labels.masked_fill(ignored, -100), use_cache=False)


def step(model, objective=lambda outputs: outputs.loss, **inputs):
    """The objective and its gradients, under an upstream gradient that is not 1."""
    model.zero_grad()
    torch.manual_seed(1)
    np.random.seed(1)  # Speech models draw their masks from it.
    given = {name: a for name, a in (batch() | inputs).items() if a is not None}
    value = objective(model(**given))
    (-1.7 * value).backward()
    return value.detach(), gradients(model)


def with_z_loss(outputs, labels, num_items_in_batch=None):
    """A loss that is written out on the logits, with the arguments of `compute_loss_func`."""
    logits, labels = outputs.logits[:, :-1].float(), labels[:, 1:]
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    losses = losses * torch.linspace(0.5, 2, labels.shape[1]) + 0.01 * logits.logsumexp(-1) ** 2
    return losses[labels != -100].sum() / (num_items_in_batch or 10)


@contextlib.contextmanager
def projections():
    """A list that gets, at the end, the rows of each matrix product that has made logits."""
    rows, cpu = [], torch.profiler.ProfilerActivity.CPU
    with in_small_chunks(), torch.profiler.profile(activities=[cpu], record_shapes=True) as seen:
        yield rows
    for event in seen.profiler.kineto_results.events():
        if event.name() in ("aten::mm", "aten::addmm", "aten::bmm"):
            a, b = event.shapes()[event.name() == "aten::addmm" :][:2]
            rows += [math.prod(a[:-1])] * (b[-1] == CLASS_COUNT)


@contextlib.contextmanager
def no_logits():
    """Logits are made, but never for more than a few tokens at once."""
    with projections() as rows:
        yield
    assert 0 < max(rows) <= FEW, f"the logits of {max(rows)} tokens were made at once"


def gradients(model):
    return [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]


def assert_close(got, expected, tolerance=1e-4):
    """Each tensor against its own size; one that is all rounding noise, against the largest."""
    largest = max(e.norm() for e in expected if e is not None)
    assert largest > 0
    for index, (g, e) in enumerate(zip(got, expected, strict=True)):
        assert (g is None) == (e is None), f"tensor {index}"
        if e is not None:
            assert g.dtype == e.dtype
            assert (g - e).norm() <= tolerance * (e.norm() + 1e-3 * largest), f"tensor {index}"


def assert_same_step(patched, stock, *objective, tolerance=1e-4, **inputs):
    (got, got_gradients), (expected, expected_gradients) = (
        step(model, *objective, **inputs) for model in (patched, stock)
    )
    assert_close([got], [expected], tolerance / 10)
    assert_close(got_gradients, expected_gradients, tolerance)


def assert_fused_step(patched, stock, *objective, tolerance=1e-4, **inputs):
    assert_same_step(patched, stock, *objective, tolerance=tolerance, **inputs)
    with no_logits():  # Here the head has its factors; above, of so few tokens, their product.
        got = step(patched, *objective, **inputs)[1]
    assert_close(got, gradients(stock), tolerance)
