"""Compare patched with stock for every class: python -m tests.transformers.sweep [FAMILY]"""

import argparse
import copy
import inspect
import sys
import warnings
from collections import defaultdict

import torch
import transformers

from dloss.transformers import NotFusedWarning
from tests.transformers.models import (
    BATCH,
    CLASSES,
    FEW,
    KINDS,
    LENGTH,
    assert_same_step,
    projections,
    step,
    twins,
)

# Any positive number will do: the point is that no scale is 1 and every softcap bites.
SCALES = dict(
    final_logit_softcapping=3.0,
    logits_soft_cap=3.0,
    output_logit_soft_cap=3.0,
    logit_scale=0.3,
    logits_scaling=1.7,
    lm_head_multiplier=0.6,
)
_ZAMBA = dict(layers_block_type=["mamba", "hybrid"], use_mamba_kernels=False)
_ROPE = dict(rope_type="default", rope_theta=1e4, mrope_section=[1, 1, 2])
# What the common sizes leave inconsistent.
OPTIONS = dict(
    big_bird=dict(attention_type="original_full"),
    bigbird_pegasus=dict(attention_type="original_full"),
    cohere_compass_text=dict(rope_parameters=dict(full_attention=_ROPE)),
    dbrx=dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    dots1=dict(n_shared_experts=1),
    gpt_neo=dict(attention_types=[[["global", "local"], 1]]),
    kolibri1_1=dict(head_dim=16, index_head_dim=16, index_num_heads=1),
    lfm2_moe=dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    longcat_flash=dict(head_dim=4, zero_expert_num=2),
    mamba2=dict(head_dim=16),
    mimo_v2_flash=dict(num_key_value_heads=2, head_dim=12),
    neomme=dict(head_dim=16),
    perceiver=dict(max_position_embeddings=LENGTH),
    reformer=dict(  # It reseeds its dropout at random.
        axial_pos_embds=False,
        attn_layers=["local"],
        hidden_dropout_prob=0.0,
        local_attention_probs_dropout_prob=0.0,
    ),
    xmod=dict(default_language="en_XX"),
    zamba=_ZAMBA | dict(layers_block_type=["hybrid", "hybrid"], attention_hidden_size=None),
    zamba2=_ZAMBA,
    zaya=dict(num_experts_per_tok=1, num_key_value_heads=2),
)
OPTIONS |= dict.fromkeys(
    [
        "cosmos3_edge",
        "glm46v",
        "glm4v",
        "glm_ocr",
        "hy_v4_vl",
        "paddleocr_vl",
        "qwen2_5_omni_thinker",
        "qwen2_5_vl",
        "qwen2_vl",
    ],
    dict(text_config=dict(rope_parameters=_ROPE)),
)


def inputs_for(model):
    """The first kind of input on which the stock model trains."""
    known, errors = inspect.signature(model.forward).parameters, []
    sound = torch.randn(BATCH, 4000, generator=torch.manual_seed(0))
    offers = [
        {},
        *(
            dict(input_features=sound[:, :3200].view(BATCH, *s))
            for s in [(80, 40), (40, 80), (20, 160)]
        ),
        dict(input_values=sound),
        dict(pixel_values=sound[:, :3072].view(BATCH, 3, 32, 32)),
    ]
    for offer in offers:
        if not offer.keys() <= known.keys():
            continue
        for without in [], ["use_cache"], ["input_ids"], ["input_ids", "use_cache"]:
            inputs = offer | dict.fromkeys(without)
            try:
                assert step(model, **inputs)[0].isfinite()
                return inputs
            except Exception as error:
                errors.append(error)
    raise errors[0]


def verdict(family):
    known = inspect.signature(getattr(transformers, CLASSES[family]).config_class).parameters
    options = {name: value for name, value in SCALES.items() if name in known}
    options |= copy.deepcopy(OPTIONS.get(family.split("/")[-1], {}))
    try:
        patched, stock = twins(family, **options)
        inputs = inputs_for(stock)
    except Exception as error:
        return "the stock model does not train at this size", repr(error)[:170]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NotFusedWarning)
        try:
            assert_same_step(patched, stock, **inputs)
            with projections() as rows:
                step(patched, **inputs)
        except Exception as error:
            return "DIFFERENT", repr(error)[:170]
    said = [str(w.message) for w in caught if w.category is NotFusedWarning]
    if said:
        return "the same, on the ordinary path", said[0]
    if max(rows, default=0) > FEW:
        return "DIFFERENT", "it makes its logits, and does not say so"
    return "the same, fused", ""


def kind_of(family):
    return family.rpartition("/")[0] or "causal"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "families", nargs="*", help=f"as in gpt2 or masked/bert; or {', '.join(KINDS)}"
    )
    first = {}
    for family, name in CLASSES.items():
        first.setdefault(name, family)
    families = []
    for word in parser.parse_args().families or KINDS:
        families += [f for f in first.values() if kind_of(f) == word] if word in KINDS else [word]
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for family in families:
        group, detail = verdict(family)
        groups[f"{kind_of(family)}: {group}"].append(family)
        print(f"{family}: {group}. {detail}", flush=True)
    for group, members in sorted(groups.items()):
        print(f"{len(members):4} {group}")
    return any("DIFFERENT" in group for group in groups)


if __name__ == "__main__":
    sys.exit(main())
