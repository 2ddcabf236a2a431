"""all-MiniLM-L6-v2's encoder in Flax linen. Its defaults are Flax's, which are not BERT's."""

from flax import linen as nn
from jax import numpy as jnp

WIDTH, HEADS, DEPTH = 384, 12, 6


class Block(nn.Module):
    epsilon: float
    approximate: bool

    @nn.compact
    def __call__(self, x, mask):
        attended = nn.MultiHeadDotProductAttention(HEADS, name="attention")(x, mask=mask)
        x = nn.LayerNorm(self.epsilon, name="attention_norm")(x + attended)
        h = nn.gelu(nn.Dense(4 * WIDTH, name="up")(x), self.approximate)
        return nn.LayerNorm(self.epsilon, name="output_norm")(x + nn.Dense(WIDTH, name="down")(h))


class MiniLM(nn.Module):
    epsilon: float = 1e-6
    approximate: bool = True

    @nn.compact
    def __call__(self, input_ids, token_type_ids, attention_mask):
        x = nn.Embed(30522, WIDTH, name="words")(input_ids)
        x += nn.Embed(2, WIDTH, name="segments")(token_type_ids)
        x += nn.Embed(512, WIDTH, name="positions")(jnp.arange(input_ids.shape[1]))
        x = nn.LayerNorm(self.epsilon, name="embedding_norm")(x)
        mask = attention_mask[:, None, None, :] == 1
        for i in range(DEPTH):
            x = Block(self.epsilon, self.approximate, name=f"layer_{i}")(x, mask)
        return x
