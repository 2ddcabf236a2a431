"""A small random Mamba-2: transformers' against mamba2-jax's Flax nnx model.

The reference takes a token at a time, and updates its state once for each. The port takes the text
in two pieces and carries its states from the first to the second. It pads each piece to a whole
number of chunks, and works out a chunk with products of matrices.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, randomise, renamed, tokens

VOCABULARY, WIDTH, LAYERS = 70, 24, 2
INNER, HEAD_WIDTH, STATE = 48, 8, 10
LENGTH, FIRST_PIECE, CHUNK = 12, 7, 4
MIXER = "backbone.layers.{}.mixer"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "head_dim": HEAD_WIDTH,
    "state_size": STATE,
    "tie_word_embeddings": False,
}
NAMES = {
    r"embeddings\.weight": "embedder.embedding",
    r"norm_f": "final_norm",
    r"conv1d": "conv1d.conv",
    r"(_proj|conv|lm_head)\.weight": r"\1.kernel",
}


def ref_call(model, ids):
    cache, steps = None, []
    for token in as_torch(ids, model).split(1, dim=1):
        result = model(token, cache=cache, use_cache=True)
        cache = result.cache
        steps.append(result.logits)
    return torch.cat(steps, dim=1)


def cand_call(model, ids):
    import jax.numpy as jnp

    ids = jnp.asarray(ids)
    first = model(ids[:, :FIRST_PIECE])
    second = model(ids[:, FIRST_PIECE:], cache=first["cache"])
    return jnp.concatenate([first["logits"], second["logits"]], axis=1)


def make_reference():
    from transformers import Mamba2Config, Mamba2ForCausalLM

    config = Mamba2Config(**SIZES, num_heads=INNER // HEAD_WIDTH, n_groups=1, chunk_size=CHUNK)
    model = randomise(Mamba2ForCausalLM(config))
    for layer in model.backbone.layers:
        layer.mixer.dt_bias.data -= 1.5  # short steps, so that a state outlasts a chunk
    return model


def make_candidate(chunk_size=CHUNK, **changes):
    from flax import nnx

    package = library("mamba2_jax")
    config = package.Mamba2Config(**SIZES, chunk_size=chunk_size, **changes)
    return package.Mamba2ForCausalLM(config, rngs=nnx.Rngs(0))


def parameter_at(model, path):
    node = model
    for part in path.split("."):
        node = node[int(part)] if part.isdigit() else getattr(node, part)
    return node


def build(skip=None, **changes):
    import jax.numpy as jnp

    reference, candidate = make_reference(), make_candidate(**changes)
    for name, tensor in renamed(reference.state_dict(), NAMES).items():
        last_part = name.rpartition(".")[2]
        if last_part == skip:
            continue
        values = tensor.numpy().T if last_part == "kernel" else tensor.numpy()
        parameter_at(candidate, name)[...] = jnp.array(values)
    return Case(reference, candidate, (tokens(2, LENGTH, VOCABULARY),), ref_call, cand_call)


def mixers(case):
    return [layer.mixer for layer in case.candidate.backbone.layers]


def in_mixers(*ends):
    return each(LAYERS, *(MIXER + end for end in ends))


def clean_port():
    return build()


def clean_one_chunk_to_a_piece():
    """The first piece then takes the package's path for a text with no state and no padding."""
    return build(chunk_size=8)


def skip_weights_not_loaded():
    """`D` keeps its ones. The scan that reads it is functional code."""
    return build(skip="D").expect(in_mixers("", ".D", ".norm"), ["weight-differs"])


def b_and_c_exchanged():
    """The converter takes the fused projection to hold C before B, and leaves the convolution."""
    case = build()
    b_start, c_start = 2 * INNER, 2 * INNER + STATE
    for mixer in mixers(case):
        kernel = mixer.in_proj.kernel
        order = np.arange(kernel.shape[1])
        order[b_start : c_start + STATE] = np.roll(order[b_start : c_start + STATE], STATE)
        kernel[...] = kernel[...][:, order]
    return case.expect(in_mixers(".in_proj"), ["weight-permuted", "layout"])


def taps_reversed():
    """The last layer's kernel is flipped in time, as for a true convolution."""
    case = build()
    kernel = mixers(case)[-1].conv1d.conv.kernel
    kernel[...] = kernel[...][::-1]
    conv = MIXER.format(LAYERS - 1) + ".conv1d"
    return case.expect([conv, f"{conv}.conv"], ["weight-permuted", "weight-transposed"])


def steps_clamped():
    """`time_step_min` and `time_step_max`, which only set initial values, are given as limits."""
    case = build(time_step_limit=(0.001, 0.1))
    return case.expect(in_mixers("", ".norm"), ["extra-op"])


def gate_after_the_norm():
    """The original's `norm_before_gate`, which its released models leave off."""
    from flax import nnx

    case = build()

    class NormThenGate(library("mamba2_jax").RMSNorm):
        def __call__(self, hidden_states, residual):
            return super().__call__(hidden_states) * nnx.silu(residual)

    for mixer in mixers(case):
        rewrite(mixer.norm, NormThenGate)
    return case.expect(in_mixers(".norm"), ["op-order"])


def convolution_forgets_the_first_piece():
    """It pads the second piece with zeros, where the last inputs of the first belong."""
    case = build()

    class Stateless(type(mixers(case)[0].conv1d)):
        def __call__(self, x, conv_state=None):
            return super().__call__(x)

    for mixer in mixers(case):
        rewrite(mixer.conv1d, Stateless)
    return case.expect(in_mixers(".conv1d"), ["cache", "padding"])


BUILDERS = [
    clean_port,
    clean_one_chunk_to_a_piece,
    skip_weights_not_loaded,
    b_and_c_exchanged,
    taps_reversed,
    steps_clamped,
    gate_after_the_norm,
    convolution_forgets_the_first_piece,
]
