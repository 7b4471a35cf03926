"""Compare patched with stock for every causal class: python -m tests.transformers.sweep [FAMILY]"""

import argparse
import inspect
import sys
import warnings
from collections import defaultdict

import transformers

from dloss.transformers import NotFusedWarning
from tests.transformers.models import CLASSES, assert_same_step, step, twins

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
    cohere_compass_text=dict(rope_parameters=dict(full_attention=_ROPE)),
    dbrx=dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    dots1=dict(n_shared_experts=1),
    gpt_neo=dict(attention_types=[[["global", "local"], 1]]),
    kolibri1_1=dict(head_dim=16, index_head_dim=16, index_num_heads=1),
    lfm2_moe=dict(layer_types=["conv", "full_attention"], num_dense_layers=1),
    longcat_flash=dict(head_dim=4, zero_expert_num=2),
    mamba2=dict(head_dim=16),
    mimo_v2_flash=dict(num_key_value_heads=2, head_dim=12),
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


def verdict(family):
    known = inspect.signature(getattr(transformers, CLASSES[family]).config_class).parameters
    options = {name: value for name, value in SCALES.items() if name in known}
    try:
        patched, stock = twins(family, **options | OPTIONS.get(family, {}))
        assert step(stock)[0].isfinite()
    except Exception as error:
        return "the stock model does not train at this size", repr(error)[:170]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NotFusedWarning)
        try:
            assert_same_step(patched, stock)
        except Exception as error:
            return "DIFFERENT", repr(error)[:170]
    said = [str(w.message) for w in caught if w.category is NotFusedWarning]
    return ("the same, on the ordinary path", said[0]) if said else ("the same, fused", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types (default: one for each class)")
    families = parser.parse_args().families or {c: f for f, c in CLASSES.items()}.values()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    groups = defaultdict(list)
    for family in families:
        group, detail = verdict(family)
        groups[group].append(family)
        print(f"{family}: {group}. {detail}", flush=True)
    for group, members in groups.items():
        print(f"{len(members):4} {group}")
    return "DIFFERENT" in groups


if __name__ == "__main__":
    sys.exit(main())
