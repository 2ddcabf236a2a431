"""The decoder of a small random Mimi, an audio codec: transformers' against the moshi package's.

The reference decodes all the frames at once, with Q, K and V apart. The port fuses the three and
streams a frame at a time: its convolutions keep their last inputs, its transposed ones add up
their overlaps, and it attends over a ring of slots that is longer than the sound.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, randomise, renamed, swap, tokens

WIDTH, INNER, HEADS, LAYERS, CONTEXT = 32, 48, 4, 2, 14
FILTERS, RATIOS, RESIDUAL_BLOCKS = 6, [3, 2], 2
BOOKS, CODES, CODE_WIDTH = 3, 16, 12
FRAMES, SAMPLE_RATE, FRAME_RATE = 5, 120, 10
LAYER = "decoder_transformer.transformer.layers.{}"
TRANSPOSED = ("decoder.model.2", "decoder.model.6")
DILATED = ("decoder.model.4.block.1", "decoder.model.8.block.1")
NAMES = {
    r"^decoder\.upsample\.conv": "upsample.convtr.convtr.convtr",
    r"^decoder\.decoder_transformer": "decoder_transformer.transformer",
    r"^decoder\.decoder_seanet\.layers": "decoder.model",
    r"(model\.[26])\.conv": r"\1.convtr.convtr",
    r"\.conv\.": ".conv.conv.",
    r"semantic_residual_vector_quantizer": "rvq_first",
    r"acoustic_residual_vector_quantizer": "rvq_rest",
    r"layers\.(\d)\.codebook": r"vq.layers.\1._codebook",
    r"initialized": "_initialized",
    r"embed_sum": "embedding_sum",
    r"o_proj": "out_projs.0",
    r"mlp\.fc": "linear",
    r"input_layernorm": "norm1",
    r"post_attention_layernorm": "norm2",
    r"self_attn_layer_scale": "layer_scale_1",
    r"mlp_layer_scale": "layer_scale_2",
}


def ref_call(model, codes):
    for codebook in codebooks(model):
        codebook._embed = None  # a cached table, which would keep its dtype when the model is cast
    return model.decode(as_torch(codes, model)).audio_values


def cand_call(model, codes):
    codes = as_torch(codes, model)
    with model.streaming(len(codes)):
        return torch.cat([model.decode(frame) for frame in codes.split(1, dim=-1)], dim=-1)


def codebooks(reference):
    return [module for name, module in reference.named_modules() if name.endswith(".codebook")]


def make_reference():
    from transformers import MimiConfig, MimiModel

    config = MimiConfig(
        sampling_rate=SAMPLE_RATE,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        num_hidden_layers=LAYERS,
        sliding_window=CONTEXT,
        num_filters=FILTERS,
        upsampling_ratios=RATIOS,
        num_residual_layers=RESIDUAL_BLOCKS,
        upsample_groups=WIDTH,
        num_quantizers=BOOKS,
        codebook_size=CODES,
        codebook_dim=CODE_WIDTH,
        vector_quantization_hidden_dimension=CODE_WIDTH,
    )
    config.encoder_config = None
    model = randomise(MimiModel(config))
    random = np.random.default_rng(2)
    for codebook in codebooks(model):
        codebook.embed_sum.copy_(torch.tensor(random.standard_normal((CODES, CODE_WIDTH))))
        codebook.cluster_usage.copy_(torch.tensor(random.uniform(0.5, 2, CODES)))
    return model


def make_candidate(context=CONTEXT, dilation_base=2, rotation="rope"):
    loaders = library("moshi.models.loaders", without="sphn")
    released = loaders._mimi_config
    seanet = {
        "dimension": WIDTH,
        "n_filters": FILTERS,
        "ratios": RATIOS,
        "n_residual_layers": RESIDUAL_BLOCKS,
        "dilation_base": dilation_base,
    }
    transformer = {
        "d_model": WIDTH,
        "input_dimension": WIDTH,
        "output_dimensions": [WIDTH],
        "dim_feedforward": INNER,
        "num_heads": HEADS,
        "num_layers": LAYERS,
        "context": context,
        "positional_embedding": rotation,
    }
    config = {
        "sample_rate": SAMPLE_RATE,
        "frame_rate": FRAME_RATE,
        "channels": 1,
        "seanet": {**released["seanet"], **seanet},
        "transformer": {**released["transformer"], **transformer},
        "quantizer": {
            "dimension": CODE_WIDTH,
            "n_q": BOOKS,
            "bins": CODES,
            "input_dimension": WIDTH,
            "output_dimension": WIDTH,
        },
    }
    model = loaders.get_mimi(None, config, num_codebooks=BOOKS)
    model.encoder = model.encoder_transformer = model.downsample = None
    return model


def halves_to_pairs(weight):
    """The reference rotates the two halves of a head together, and the port its neighbours."""
    return weight.reshape(HEADS, 2, -1, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)


def converted(reference, permute):
    state = renamed(reference.state_dict(), NAMES)
    for attention in each(LAYERS, f"{LAYER}.self_attn"):
        query, key, value = (state.pop(f"{attention}.{letter}_proj.weight") for letter in "qkv")
        if permute:
            query, key = halves_to_pairs(query), halves_to_pairs(key)
        state[f"{attention}.in_projs.0.weight"] = torch.cat([query, key, value])
    return state


def build(permute=True, skip=None, **changes):
    reference = make_reference()
    candidate = loaded(make_candidate(**changes), converted(reference, permute), skip)
    codes = tokens(2, BOOKS * FRAMES, CODES).reshape(2, BOOKS, FRAMES)
    return Case(reference, candidate, (codes,), ref_call, cand_call)


def in_attentions(*ends):
    return each(LAYERS, *(f"{LAYER}.self_attn{end}" for end in ends))


def clean_port():
    return build()


def clean_halves_rotated():
    """The port is set to rotate halves, and takes the rows of Q and K as they are."""
    return build(permute=False, rotation="rope_concat")


def usage_not_loaded():
    """A code's vector is a sum over a count, and the counts are buffers that keep their ones."""
    case = build(skip="cluster_usage")
    # The codebooks are reached through `decode` methods, so the projection is the next to run.
    places = ["quantizer"]
    for name, count in (("quantizer.rvq_first", 1), ("quantizer.rvq_rest", BOOKS - 1)):
        codebook = name + ".vq.layers.{}._codebook"
        places += [name, f"{name}.output_proj", *each(count, codebook, f"{codebook}.cluster_usage")]
    return case.expect(places, ["buffer-differs"])


def rows_not_permuted_for_the_rotation():
    case = build(permute=False)
    # The layers share one rotation, which may go by any of its names.
    places = ["decoder_transformer.transformer.rope"]
    places += in_attentions("", ".in_projs.0", ".rope", ".out_projs.0")
    return case.expect(places, ["rope", "weight-permuted"])


def layer_scales_exchanged():
    """In the last layer alone."""
    case = build()
    names = [f"{LAYER.format(LAYERS - 1)}.layer_scale_{number}" for number in (1, 2)]
    swap(*map(case.candidate.get_submodule, names))
    return case.expect([*names, *(f"{name}.scale" for name in names)], ["weight-permuted"])


def context_counted_in_frames():
    """The transformer takes two steps to a frame, so its window is half of what it should be."""
    case = build(context=CONTEXT // 2)
    return case.expect(in_attentions("", ".out_projs.0"), ["mask", "cache"])


def dilation_does_not_grow():
    places = [name + end for name in DILATED for end in ("", ".conv", ".conv.conv")]
    return build(dilation_base=1).expect(places, ["shift"])


def bias_twice_in_the_overlaps():
    """The tail that a transposed convolution keeps for the next frame still has its bias in it."""
    case = build()
    layers = [case.candidate.get_submodule(name) for name in TRANSPOSED]

    class BiasedTail(type(layers[0])):
        def forward(self, x):
            tail = self._streaming_state.partial
            overlap = tail.shape[-1]
            y = self.convtr(x)
            y[..., :overlap] += tail
            tail[:] = y[..., -overlap:]
            return y[..., :-overlap]

    for layer in layers:
        rewrite(layer, BiasedTail)
    places = [*TRANSPOSED, "decoder.model.3", "decoder.model.7"]
    return case.expect(places, ["offset"])


BUILDERS = [
    clean_port,
    clean_halves_rotated,
    usage_not_loaded,
    rows_not_permuted_for_the_rotation,
    layer_scales_exchanged,
    context_counted_in_frames,
    dilation_does_not_grow,
    bias_twice_in_the_overlaps,
]
