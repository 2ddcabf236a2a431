"""RoBERTa's encoder in Flax nnx, with Flax's own attention layer and its head axis."""

import jax
import numpy as np
from flax import nnx
from jax import numpy as jnp

WIDTH, HEADS, PAD = 768, 12, 1


class Norm(nnx.LayerNorm):
    def __init__(self, rngs):
        super().__init__(WIDTH, epsilon=1e-5, rngs=rngs)


class Inlet(nnx.Module):
    def __init__(self, words, rngs):
        self.words = nnx.Embed(words, WIDTH, rngs=rngs)
        self.places = nnx.Embed(514, WIDTH, rngs=rngs)
        self.segment = nnx.Param(jnp.zeros(WIDTH))
        self.norm = Norm(rngs)

    def __call__(self, ids, real):
        positions = jnp.cumsum(real, -1) * real + PAD
        return self.norm(self.words(ids) + self.segment[...] + self.places(positions))


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x), approximate=False))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attend = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.after_attend, self.mlp, self.after_mlp = Norm(rngs), Mlp(rngs), Norm(rngs)

    def __call__(self, x, real):
        x = self.after_attend(x + self.attend(x, mask=real[:, None, None, :] == 1))
        return self.after_mlp(x + self.mlp(x))


class Encoder(nnx.Module):
    def __init__(self, words, depth, rngs):
        self.inlet = Inlet(words, rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(depth))

    def __call__(self, ids, real):
        x = self.inlet(ids, real)
        for block in self.blocks:
            x = block(x, real)
        return x


def convert(weights):
    source = {name: value.numpy() for name, value in weights.items()}
    words = len(source["embeddings.word_embeddings.weight"])
    depth = sum(name.endswith("query.weight") for name in source)
    model = nnx.eval_shape(lambda: Encoder(words, depth, nnx.Rngs(0)))

    def fill(parameter, values):
        parameter.set_value(jax.device_put(np.array(values).reshape(parameter.shape)))

    def layer(module, name):
        is_norm = isinstance(module, Norm)
        fill(module.scale if is_norm else module.kernel, source[f"{name}.weight"].T)
        fill(module.bias, source[f"{name}.bias"])

    fill(model.inlet.words.embedding, source["embeddings.word_embeddings.weight"])
    fill(model.inlet.places.embedding, source["embeddings.position_embeddings.weight"])
    fill(model.inlet.segment, source["embeddings.token_type_embeddings.weight"])
    layer(model.inlet.norm, "embeddings.LayerNorm")
    for i, block in enumerate(model.blocks):
        old = f"encoder.layer.{i}"
        for part in ("query", "key", "value"):
            layer(getattr(block.attend, part), f"{old}.attention.self.{part}")
        layer(block.attend.out, f"{old}.attention.output.dense")
        layer(block.after_attend, f"{old}.attention.output.LayerNorm")
        layer(block.mlp.up, f"{old}.intermediate.dense")
        layer(block.mlp.down, f"{old}.output.dense")
        layer(block.after_mlp, f"{old}.output.LayerNorm")
    return model
