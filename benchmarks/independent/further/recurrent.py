"""A small random xLSTM: transformers against the xlstm package.

The reference takes the whole sequence in chunks, with a projection for each gate. The port takes
one token at a time, carries a state, and has its projections fused.
"""

from functools import partial
from unittest import mock

import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, randomise, renamed, tokens

LAYERS, WIDTH, HEADS, VOCABULARY = 2, 128, 4, 100
LENGTH, CHUNK = 12, 4
NAMES = {"backbone.embeddings": "embedding"}
MIXER = "backbone.blocks.{}.mlstm_layer"


def ref_call(model, ids):
    return model(as_torch(ids, model), use_cache=False).logits


def cand_call(model, ids, prompt_length=1):
    ids = as_torch(ids, model)
    logits, state = model(ids[:, :prompt_length])
    steps = [logits]
    for position in range(prompt_length, ids.shape[1]):
        logits, state = model(ids[:, position : position + 1], state)
        steps.append(logits)
    return torch.cat(steps, dim=1)


def chunked_model():
    # Where it finds the xlstm package, transformers runs that in place of its own code.
    with mock.patch("transformers.utils.is_xlstm_available", return_value=False):
        from transformers.models.xlstm import configuration_xlstm, modeling_xlstm
    assert not modeling_xlstm.external_xlstm

    config = configuration_xlstm.xLSTMConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        num_hidden_layers=LAYERS,
        num_heads=HEADS,
        chunk_size=CHUNK,
        ffn_proj_factor=1.5,
        mode="train",  # every token goes through the chunked kernel
    )
    model = randomise(modeling_xlstm.xLSTMForCausalLM(config))
    for block in model.backbone.blocks:  # it forgets slowly, as a trained model does
        block.mlstm_layer.fgate_preact.bias.data += 2
    return model


def port(reference, skip=None, **changes):
    xlstm = library("xlstm.xlstm_large.model")
    config = xlstm.xLSTMLargeConfig(
        embedding_dim=WIDTH,
        num_heads=HEADS,
        num_blocks=LAYERS,
        vocab_size=VOCABULARY,
        ffn_proj_factor=1.5,
        weight_mode="fused",
        mode="inference",
        return_last_states=True,
        chunk_size=CHUNK,
        chunkwise_kernel="chunkwise--native_autograd",
        sequence_kernel="native_sequence__native",
        step_kernel="native",
        **changes,
    )
    fuse = library("xlstm.xlstm_large.utils").convert_single_weights_to_fused_weights
    return loaded(xlstm.xLSTMLarge(config), fuse(renamed(reference.state_dict(), NAMES)), skip)


def build(**changes):
    reference = chunked_model()
    inputs = (tokens(2, LENGTH, VOCABULARY),)
    return Case(reference, port(reference, **changes), inputs, ref_call, cand_call)


def mixers(case):
    return [block.mlstm_layer for block in case.candidate.backbone.blocks]


def clean_port():
    return build()


def clean_prompt_then_steps():
    """Six tokens go in at once, which the port pads to two chunks. The rest go one at a time."""
    case = build()
    case.cand_call = partial(cand_call, prompt_length=6)
    return case


def forget_gate_before_input_gate():
    """The two gates are fused in alphabetical order."""
    case = build()
    for mixer in mixers(case):
        for weight in mixer.ifgate_preact.parameters():
            input_gate, forget_gate = weight.data.chunk(2)
            weight.data = torch.cat([forget_gate, input_gate])
    places = each(LAYERS, MIXER, f"{MIXER}.ifgate_preact")
    return case.expect(places, ["weight-permuted", "layout"])


def head_norm_not_loaded():
    norm = f"{MIXER}.multihead_norm"
    return build(skip="multihead_norm").expect(each(LAYERS, norm), ["weight-differs"])


def output_not_transposed():
    """In the second layer alone."""
    case = build()
    projection = mixers(case)[1].out_proj
    projection.weight.data = projection.weight.data.T.contiguous()
    return case.expect([f"{MIXER.format(1)}.out_proj"], ["weight-transposed"])


def gate_cap_value():
    """Unlisted: the gates are capped at the logits' 30, and not at 15."""
    places = each(LAYERS, MIXER, f"{MIXER}.mlstm_backend")
    return build(gate_soft_cap=30.0).expect(places, ["unknown", "wrong-op"])


def head_norm_not_centred():
    """Each head gets an RMS norm, as the rest of the model has, for its layer norm."""
    case = build()
    components = library("xlstm.xlstm_large.components")
    for mixer in mixers(case):
        rewrite(mixer.multihead_norm, components.MultiHeadRMSNorm)
    return case.expect(each(LAYERS, f"{MIXER}.multihead_norm"), ["missing-op"])


def stabiliser_not_carried():
    """Unlisted: the running maximum, by which the state is scaled, restarts at each token."""
    case = build()

    class Restarting(type(mixers(case)[0].mlstm_backend)):
        def forward(self, m_initial, **arguments):
            return super().forward(**arguments)

    for mixer in mixers(case):
        rewrite(mixer.mlstm_backend, Restarting)
    places = each(LAYERS, MIXER, f"{MIXER}.mlstm_backend", f"{MIXER}.multihead_norm")
    return case.expect(places, ["unknown", "cache", "missing-op"])


BUILDERS = [
    clean_port,
    clean_prompt_then_steps,
    forget_gate_before_input_gate,
    head_norm_not_loaded,
    output_not_transposed,
    gate_cap_value,
    head_norm_not_centred,
    stabiliser_not_carried,
]
