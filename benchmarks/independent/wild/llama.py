"""Three layers of SmolLM2, with Llama 3.2's scaled rotation: transformers against torchtune."""

import numpy as np

from benchmarks.independent.calls import as_torch, fill_from_checkpoint, hub_config, token_ids
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, swap

REPO = "HuggingFaceTB/SmolLM2-135M"
LAYERS, LENGTH = 3, 20
TEXTS = [
    "The ferry leaves at seven each morning, "
    "unless the wind is from the north and the harbour is shut.",
    "In 1905 a clerk in Bern published four papers, "
    "and one of them explained why pollen jiggles in water.",
]
ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
UNUSED = "torchao torchvision torchdata datasets omegaconf kagglehub blobfile"
ROTATION = each(
    LAYERS, "layers.{}.attn", "layers.{}.attn.pos_embeddings", "layers.{}.attn.output_proj"
)


def ref_call(model, ids, real):
    real = as_torch(real, model)
    positions = (real.long().cumsum(1) - 1).clamp(min=0)
    return model(as_torch(ids, model), real, position_ids=positions, use_cache=False).logits


def cand_call(model, ids, real):
    real = as_torch(real, model)
    if real.all():
        return model(as_torch(ids, model))
    generation = library("torchtune.generation", UNUSED)
    mask = generation.get_causal_mask_from_padding_mask(real)
    positions = generation.get_position_ids_from_padding_mask(real)
    return model(as_torch(ids, model), mask=mask, input_pos=positions)


def port(reference, **changes):
    settings = {
        "vocab_size": 49152,
        "num_layers": LAYERS,
        "num_heads": 9,
        "num_kv_heads": 3,
        "embed_dim": 576,
    }
    settings.update(max_seq_len=64, rope_base=100_000, intermediate_dim=1536, norm_eps=1e-5)
    model = library("torchtune.models.llama3_2", UNUSED).llama3_2(**{**settings, **changes})
    convert = library("torchtune.models.convert_weights", UNUSED).hf_to_tune
    state = convert(reference.state_dict(), num_heads=9, num_kv_heads=3, dim=576)
    del state["output.weight"]
    return loaded(model, state)


def build(pads=0, **changes):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = hub_config(
        LlamaConfig,
        REPO,
        num_hidden_layers=LAYERS,
        rope_parameters=ROPE,
        max_position_embeddings=131072,
    )
    reference = fill_from_checkpoint(LlamaForCausalLM(config), REPO)
    ids = np.array([row[:LENGTH] for row in token_ids(REPO, TEXTS)])
    real = np.ones(ids.shape, bool)
    ids[1], real[1, :pads] = np.roll(ids[1], pads), False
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


def clean_left_padded():
    return build(pads=6)


def clean_bf16():
    """As torchtune's recipes do it: the weights are bf16 and the table of rotations is not."""
    case = build()
    for weight in case.candidate.parameters():
        weight.data = weight.data.bfloat16()
    return case


def rope_base():
    """The builder's default base is left in."""
    return build(rope_base=500_000).expect(ROTATION, ["rope"])


def rope_scale_factor():
    """Unlisted: Llama 3.1's factor of 8 for 3.2's 32. Only the slowest rotations change."""
    return build(scale_factor=8).expect(ROTATION, ["unknown", "rope", "buffer-differs"])


def rows_not_permuted():
    """The keys were renamed by hand, so Q and K keep transformers' order of rows."""
    case = build()
    for ours, theirs in zip(case.candidate.layers, case.reference.model.layers):
        ours.attn.q_proj.load_state_dict(theirs.self_attn.q_proj.state_dict())
        ours.attn.k_proj.load_state_dict(theirs.self_attn.k_proj.state_dict())
    places = ROTATION + each(LAYERS, "layers.{}.attn.q_proj", "layers.{}.attn.k_proj")
    return case.expect(places, ["rope", "weight-permuted"])


def gate_and_up_swapped():
    case = build()
    for layer in case.candidate.layers:
        swap(layer.mlp.w1, layer.mlp.w3)
    places = each(
        LAYERS, "layers.{}.mlp", "layers.{}.mlp.w1", "layers.{}.mlp.w3", "layers.{}.mlp.activation"
    )
    return case.expect(places, ["weight-permuted"])


def norm_epsilon():
    places = [*each(LAYERS, "layers.{}.sa_norm", "layers.{}.mlp_norm"), "norm"]
    return build(norm_eps=1e-6).expect(places, ["norm-epsilon"])


def padding_mask_not_passed():
    case = build(pads=6)
    case.cand_call = lambda model, ids, real: model(as_torch(ids, model))
    return case.expect(ROTATION, ["mask", "padding"])


BUILDERS = [
    clean_port,
    clean_left_padded,
    clean_bf16,
    rope_base,
    rope_scale_factor,
    rows_not_permuted,
    gate_and_up_swapped,
    norm_epsilon,
    padding_mask_not_passed,
]
