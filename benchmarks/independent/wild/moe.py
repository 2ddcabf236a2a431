"""A small random Qwen3-MoE: transformers' stacked experts against litgpt's list of them."""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, randomise, tokens

LAYERS, EXPERTS = 2, 12
UNUSED = "lightning jsonargparse"
MIXTURE = each(LAYERS, "transformer.h.{}.mlp")
ATTENTION = each(LAYERS, "transformer.h.{}.attn", "transformer.h.{}.attn.proj")


def ref_call(model, ids, real):
    return model(as_torch(ids, model), as_torch(real, model), use_cache=False).logits


def cand_call(model, ids, real):
    return model(as_torch(ids, model))


def port(reference, order=range(EXPERTS), **changes):
    settings = {
        "block_size": 64,
        "n_layer": LAYERS,
        "n_embd": 64,
        "padded_vocab_size": 300,
        "n_head": 4,
        "head_size": 32,
    }
    settings.update(
        n_query_groups=2, norm_class_name="RMSNorm", norm_eps=1e-6, norm_qk=True, bias=False
    )
    settings.update(
        parallel_residual=False, rotary_percentage=1.0, rope_base=1_000_000, intermediate_size=48
    )
    settings.update(
        mlp_class_name="LLaMAMoE", moe_intermediate_size=48, n_expert=EXPERTS, n_expert_per_token=3
    )
    litgpt = library("litgpt", UNUSED)
    model = litgpt.GPT(litgpt.Config(**{**settings, **changes}))
    theirs, state = reference.state_dict(), {}
    for prefix in each(LAYERS, "model.layers.{}.mlp.experts"):  # the converter wants them unstacked
        gate, up = theirs.pop(f"{prefix}.gate_up_proj").chunk(2, dim=1)
        for name, stack in {
            "gate": gate,
            "up": up,
            "down": theirs.pop(f"{prefix}.down_proj"),
        }.items():
            theirs.update(
                {f"{prefix}.{i}.{name}_proj.weight": stack[j] for i, j in enumerate(order)}
            )
    library("litgpt.scripts.convert_hf_checkpoint").copy_weights_qwen_3(
        model.config, {}, state, theirs
    )
    return loaded(model, {key: state[key] for key in model.state_dict()})


def build(pads=0, normalise=True, **changes):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=300,
        hidden_size=64,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        moe_intermediate_size=48,
        num_experts=EXPERTS,
        num_experts_per_tok=3,
        norm_topk_prob=normalise,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        experts_implementation="eager" if torch.get_default_dtype() is torch.float64 else None,
    )
    reference = randomise(Qwen3MoeForCausalLM(config))
    ids, real = tokens(2, 18, 300), np.ones((2, 18), bool)
    real[1, 18 - pads :] = False
    ids[~real] = 0
    return Case(
        reference,
        port(reference, **changes),
        (ids, real),
        ref_call,
        cand_call,
        real if pads else None,
    )


def clean_port():
    return build()


def clean_right_padded():
    """litgpt takes no mask, so the pads differ, and go to other experts."""
    return build(pads=5)


def clean_bf16():
    case = build()
    case.candidate.bfloat16()
    return case


def experts_per_token():
    """Two experts for each token, not three."""
    places = MIXTURE + each(LAYERS, "transformer.h.{}.mlp.experts.0")
    return build(n_expert_per_token=2).expect(places, ["wrong-op"])


def natural_top_k_normalised():
    """Unlisted: litgpt's plain router normalises its top k, whatever `norm_topk_prob` says."""
    return build(normalise=False, norm_topk_prob=False).expect(
        MIXTURE, ["unknown", "scale", "extra-op"]
    )


def experts_sorted_as_text():
    """The experts were loaded in the order 0, 1, 10, 11, 2 and so on."""
    places = MIXTURE + [
        f"{mixture}.experts.{expert}{part}"
        for mixture in MIXTURE
        for expert in range(2, EXPERTS)
        for part in ("", ".fc_1", ".fc_2", ".proj")
    ]
    return build(order=sorted(range(EXPERTS), key=str)).expect(places, ["weight-permuted"])


def rotary_share():
    """litgpt's default rotates a quarter of each head."""
    return build(rotary_percentage=0.25).expect(ATTENTION, ["rope"])


def qk_norm_left_out():
    return build(norm_qk=False).expect(ATTENTION, ["missing-op"])


def parallel_residual():
    """Unlisted: litgpt's default feeds the experts the block's input, as GPT-NeoX does."""
    places = each(LAYERS, "transformer.h.{}", "transformer.h.{}.norm_2")
    return build(parallel_residual=True).expect(places, ["unknown", "missing-op"])


BUILDERS = [
    clean_port,
    clean_right_padded,
    clean_bf16,
    experts_per_token,
    natural_top_k_normalised,
    experts_sorted_as_text,
    rotary_share,
    qk_norm_left_out,
    parallel_residual,
]
