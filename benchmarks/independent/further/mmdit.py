"""A small random MMDiT of Stable Diffusion 3.5: KerasHub against diffusers.

A timestep and a pooled prompt condition every norm. KerasHub fuses Q, K and V, puts the text before
the image, has its channels last, and calls each half of a block twice, around the attention.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import keras_hub_module, kernel_to_torch
from benchmarks.independent.support import each, library, loaded, normal, swap

LAYERS, HEADS, WIDTH = 2, 2, 32
CHANNELS, TEXT, POOLED, TABLE_SIZE = 4, 20, 12, 8
LATENT = (8, 12, CHANNELS)


def ref_call(model, latents, text, pooled, timesteps):
    inputs = {"latent": latents, "context": text, "pooled_projection": pooled}
    return model({**inputs, "timestep": timesteps[:, None]})


def cand_call(model, *inputs):
    latents, text, pooled, timesteps = (as_torch(value, model) for value in inputs)
    return model(latents.permute(0, 3, 1, 2), text, pooled, timesteps).sample.permute(0, 2, 3, 1)


def make_reference():
    model = keras_hub_module("stable_diffusion_3.mmdit").MMDiT(
        patch_size=2,
        hidden_dim=WIDTH,
        num_layers=LAYERS,
        num_heads=HEADS,
        position_size=TABLE_SIZE,
        latent_shape=LATENT,
        context_shape=(None, TEXT),
        pooled_projection_shape=(POOLED,),
        qk_norm="rms_norm",
    )
    for seed, weight in enumerate(model.weights, start=10):
        values = normal(*weight.shape, seed=seed)
        if weight.ndim > 1:
            weight.assign(values / np.prod(weight.shape[:-1]) ** 0.5)
        else:
            weight.assign(0.2 * values + (1 if weight.name == "scale" else 0))
    return model


def affine(name, layer):
    kernel = kernel_to_torch(layer.kernel.numpy())
    return {f"{name}.weight": kernel, f"{name}.bias": layer.bias.numpy()}


def scale_first(name, layer):
    """Where a norm has a shift and a scale and no gate, diffusers takes the scale first."""
    return {key: np.roll(value, WIDTH, axis=0) for key, value in affine(name, layer).items()}


def unfused(names, layer):
    state = {}
    for key, fused in affine("{}", layer).items():
        state |= {key.format(name): part for name, part in zip(names, np.split(fused, 3))}
    return state


def converted_block(block):
    image, text = block.x_block, block.context_block
    state = {
        **affine("norm1.linear", image.ada_layer_norm.dense),
        **unfused(["attn.to_q", "attn.to_k", "attn.to_v"], image.attention_qkv),
        **unfused(["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"], text.attention_qkv),
        "attn.norm_q.weight": image.q_norm.scale.numpy(),
        "attn.norm_k.weight": image.k_norm.scale.numpy(),
        "attn.norm_added_q.weight": text.q_norm.scale.numpy(),
        "attn.norm_added_k.weight": text.k_norm.scale.numpy(),
        **affine("attn.to_out.0", image.attention_proj),
        **affine("ff.net.0.proj", image.mlp.dense1),
        **affine("ff.net.2", image.mlp.dense2),
    }
    if not block.use_context_projection:  # the last block gives no text back
        return state | scale_first("norm1_context.linear", text.ada_layer_norm.dense)
    return {
        **state,
        **affine("norm1_context.linear", text.ada_layer_norm.dense),
        **affine("attn.to_add_out", text.attention_proj),
        **affine("ff_context.net.0.proj", text.mlp.dense1),
        **affine("ff_context.net.2", text.mlp.dense2),
    }


def converted(model):
    state = {
        "pos_embed.pos_embed": model.position_embedding.position_embeddings.numpy()[None],
        **affine("pos_embed.proj", model.patch_embedding.patch_embedding),
        **affine("time_text_embed.timestep_embedder.linear_1", model.timestep_embedding.mlp.dense1),
        **affine("time_text_embed.timestep_embedder.linear_2", model.timestep_embedding.mlp.dense2),
        **affine("time_text_embed.text_embedder.linear_1", model.vector_embedding.dense1),
        **affine("time_text_embed.text_embedder.linear_2", model.vector_embedding.dense2),
        **affine("context_embedder", model.context_embedding),
        **scale_first("norm_out.linear", model.output_ada_layer_norm.dense),
        **affine("proj_out", model.output_dense),
    }
    for layer, block in enumerate(model.joint_blocks):
        prefix = f"transformer_blocks.{layer}."
        state |= {prefix + key: value for key, value in converted_block(block).items()}
    return {key: torch.tensor(value) for key, value in state.items()}


def build(skip=None):
    reference = make_reference()
    model = library("diffusers").SD3Transformer2DModel(
        sample_size=LATENT[0],
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_layers=LAYERS,
        num_attention_heads=HEADS,
        attention_head_dim=WIDTH // HEADS,
        joint_attention_dim=TEXT,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=POOLED,
        pos_embed_max_size=TABLE_SIZE,
        qk_norm="rms_norm",
    )
    timesteps = np.array([3, 17], np.float32)  # small, since float32 rounds large angles
    inputs = (normal(2, *LATENT), normal(2, 7, TEXT, seed=2), normal(2, POOLED, seed=3), timesteps)
    return Case(reference, loaded(model, converted(reference), skip), inputs, ref_call, cand_call)


def clean_port():
    return build()


def clean_chunked_mlp():
    """The port calls each MLP once for each item of the batch."""
    case = build()
    case.candidate.enable_forward_chunking(chunk_size=1, dim=0)
    return case


def shift_and_scale_exchanged():
    """The last norm's projection is copied as it is."""
    case = build()
    for weight in case.candidate.norm_out.linear.parameters():
        weight.data = weight.data.roll(WIDTH, 0)
    return case.expect(["norm_out", "norm_out.linear"], ["weight-permuted", "layout"])


def text_keys_and_values_exchanged():
    case = build()
    for block in case.candidate.transformer_blocks:
        swap(block.attn.add_k_proj, block.attn.add_v_proj)
    places = each(
        LAYERS, "transformer_blocks.{}.attn.add_k_proj", "transformer_blocks.{}.attn.add_v_proj"
    )
    return case.expect(places, ["weight-permuted"])


def positions_not_loaded():
    """diffusers keeps the table in a buffer, which starts as sines and cosines."""
    case = build(skip=r"pos_embed\.pos_embed")
    return case.expect(["pos_embed", "pos_embed.pos_embed"], ["buffer-differs", "weight-differs"])


def sines_before_cosines():
    case = build()
    case.candidate.time_text_embed.time_proj.flip_sin_to_cos = False
    places = ["time_proj", "timestep_embedder", "timestep_embedder.linear_1"]
    return case.expect([f"time_text_embed.{place}" for place in places], ["layout", "wrong-op"])


def pooled_prompt_left_out():
    case = build()

    class TimeAlone(type(case.candidate.time_text_embed)):
        def forward(self, timesteps, pooled):
            return self.timestep_embedder(self.time_proj(timesteps))

    rewrite(case.candidate.time_text_embed, TimeAlone)
    first_reader = "transformer_blocks.0.norm1"
    places = ["time_text_embed", first_reader, f"{first_reader}.silu", f"{first_reader}.linear"]
    return case.expect(places, ["missing-op"])


def scale_without_its_one():
    """The last norm multiplies by its scale, and not by one more than that."""
    case = build()

    class BareScale(type(case.candidate.norm_out)):
        def forward(self, hidden, condition):
            scale, shift = self.linear(self.silu(condition))[:, None].chunk(2, dim=-1)
            return self.norm(hidden) * scale + shift

    rewrite(case.candidate.norm_out, BareScale)
    return case.expect(["norm_out", "proj_out"], ["scale", "offset", "missing-op"])


BUILDERS = [
    clean_port,
    clean_chunked_mlp,
    shift_and_scale_exchanged,
    text_keys_and_values_exchanged,
    positions_not_loaded,
    sines_before_cosines,
    pooled_prompt_left_out,
    scale_without_its_one,
]
