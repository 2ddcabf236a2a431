"""A small random CLIP, both towers: open_clip against transformers."""

import numpy as np

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed, tokens

LAYERS, START, END = 2, 298, 299
NAMES = {
    "^visual.transformer.resblocks": "vision_model.encoder.layers",
    "^transformer.resblocks": "text_model.encoder.layers",
    "^visual.conv1": "vision_model.embeddings.patch_embedding",
    "^visual.class_embedding": "vision_model.embeddings.class_embedding",
    "^visual.positional_embedding": "vision_model.embeddings.position_embedding.weight",
    "^visual.ln_pre": "vision_model.pre_layrnorm",
    "^visual.ln_post": "vision_model.post_layernorm",
    "^visual.proj": "visual_projection.weight",
    "^token_embedding": "text_model.embeddings.token_embedding",
    "^positional_embedding": "text_model.embeddings.position_embedding.weight",
    "^ln_final": "text_model.final_layer_norm",
    "^text_projection": "text_projection.weight",
    r"ln_(\d)": r"layer_norm\1",
    "c_fc": "fc1",
    "c_proj": "fc2",
    r"\.attn\.": ".self_attn.",
}


def ref_call(model, images, ids):
    return model.get_logits(as_torch(images, model), as_torch(ids, model))[0]


def cand_call(model, images, ids):
    return model(as_torch(ids, model), as_torch(images, model)).logits_per_image


def port(reference, skip=None, hidden_act="gelu", eos_token_id=END):
    from transformers import CLIPConfig, CLIPModel

    both = {"num_hidden_layers": LAYERS, "num_attention_heads": 4, "hidden_act": hidden_act}
    text = dict(
        both, hidden_size=64, intermediate_size=256, vocab_size=300, max_position_embeddings=16
    )
    text.update(bos_token_id=START, eos_token_id=eos_token_id, pad_token_id=0)
    vision = dict(both, hidden_size=96, intermediate_size=384, image_size=32, patch_size=8)
    state = renamed(reference.state_dict(), NAMES)
    for key in [key for key in state if "in_proj_" in key]:
        for letter, part in zip("qkv", state.pop(key).chunk(3)):
            state[key.replace("in_proj_", f"{letter}_proj.")] = part
    for key in ("visual_projection.weight", "text_projection.weight"):
        state[key] = state[key].T
    return loaded(
        CLIPModel(CLIPConfig(text_config=text, vision_config=vision, projection_dim=64)),
        state,
        skip,
    )


def build(**changes):
    library("timm", "torchvision")
    open_clip = library("open_clip", "torchvision")
    vision = {"layers": LAYERS, "width": 96, "head_width": 24, "patch_size": 8, "image_size": 32}
    text = {"layers": LAYERS, "width": 64, "heads": 4, "vocab_size": 300, "context_length": 16}
    reference = randomise(open_clip.CLIP(64, vision, text))
    reference.logit_scale.data.fill_(np.log(100))
    ids = tokens(4, 16, START)
    for row, length in zip(ids, (16, 11, 7, 9)):
        row[0], row[length - 1], row[length:] = START, END, 0
    return Case(
        reference, port(reference, **changes), (normal(3, 3, 32, 32), ids), ref_call, cand_call
    )


def clean_port():
    return build()


def clean_masked_pads():
    """transformers is given the tokenizer's mask, so its pads differ. Nothing reads them."""

    def masked(model, images, ids):
        ids = as_torch(ids, model)
        return model(ids, as_torch(images, model), attention_mask=ids != 0).logits_per_image

    case = build()
    case.cand_call = masked
    return case


def clean_bf16():
    case = build()
    case.candidate.bfloat16()
    return case


def quick_gelu():
    """transformers' default, for a checkpoint that was trained with the exact GELU."""
    layer = "encoder.layers.{}.mlp.activation_fn"
    places = each(LAYERS, "vision_model." + layer, "text_model." + layer)
    return build(hidden_act="quick_gelu").expect(places, ["activation"])


def projection_not_transposed():
    case = build()
    case.candidate.text_projection.weight.data.copy_(case.reference.text_projection)
    return case.expect(["text_projection"], ["weight-transposed"])


def logit_scale_not_loaded():
    return build(skip="logit_scale").expect(["", "logit_scale"], ["weight-differs", "scale"])


def misspelt_norm_not_loaded():
    """transformers spells it `pre_layrnorm`, so a key that is spelt rightly is dropped."""
    return build(skip="pre_layrnorm").expect(["vision_model.pre_layrnorm"], ["weight-differs"])


def pooled_at_wrong_token():
    """Unlisted: no token has the default `eos_token_id`, so the first one is pooled."""
    return build(eos_token_id=49407).expect(["text_model", "text_projection"], ["unknown", "shift"])


def layers_off_by_one():
    """Each text layer has the weights of the one before it, and the first is right."""
    case = build()
    layers = case.candidate.text_model.encoder.layers
    layers[1].load_state_dict(layers[0].state_dict())
    names = [name for name, _ in layers[1].named_modules(prefix="text_model.encoder.layers.1")]
    return case.expect(names, ["weight-permuted", "weight-differs"])


BUILDERS = [
    clean_port,
    clean_masked_pads,
    clean_bf16,
    quick_gelu,
    projection_not_transposed,
    logit_scale_not_loaded,
    misspelt_norm_not_loaded,
    pooled_at_wrong_token,
    layers_off_by_one,
]
