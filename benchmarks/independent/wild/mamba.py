"""A small random Mamba: transformers against mambapy and its parallel scan."""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, randomise, renamed, tokens

LAYERS, RANK, STATE = 3, 4, 8
NAMES = {
    "backbone.embeddings": "embedding",
    "backbone.layers": "mamba.layers",
    "backbone.norm_f": "norm_f",
}
SCAN = each(LAYERS, "mamba.layers.{}.mixer", "mamba.layers.{}.mixer.out_proj")


def ref_call(model, ids, real):
    return model(as_torch(ids, model), attention_mask=as_torch(real, model), use_cache=False).logits


def cand_call(model, ids, real):
    return model(as_torch(ids, model))


def port(reference, skip=None, **changes):
    lm = library("mambapy.lm", "mamba_ssm causal_conv1d")
    model = lm.LM(
        lm.MambaConfig(d_model=64, n_layers=LAYERS, d_state=STATE, **changes), vocab_size=300
    )
    return loaded(model, renamed(reference.state_dict(), NAMES), skip)


def build(pads=slice(0), **changes):
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(vocab_size=300, hidden_size=64, num_hidden_layers=LAYERS, state_size=STATE)
    reference = randomise(MambaForCausalLM(config))
    for layer in reference.backbone.layers:  # slow decays and small steps, as in a trained model
        layer.mixer.A_log.data += torch.arange(1, STATE + 1).log()
        layer.mixer.dt_proj.bias.data -= 2
        layer.mixer.D.data += 1
    ids, real = tokens(2, 21, 300), np.ones((2, 21), bool)
    real[1, pads] = False
    ids[~real] = 0
    mask = None if real.all() else real
    return Case(reference, port(reference, **changes), (ids, real), ref_call, cand_call, mask)


def mixers(case):
    return [layer.mixer for layer in case.candidate.mamba.layers]


def clean_port():
    return build()


def clean_sequential_scan():
    return build(pscan=False)


def clean_right_padded():
    return build(pads=slice(15, None))


def kernel_flipped():
    """The kernel is reversed in time, as for a true convolution."""
    case = build()
    for mixer in mixers(case):
        mixer.conv1d.weight.data = mixer.conv1d.weight.data.flip(-1)
    return case.expect(
        each(LAYERS, "mamba.layers.{}.mixer.conv1d"), ["weight-permuted", "weight-transposed"]
    )


def b_and_c_swapped():
    case = build()
    for mixer in mixers(case):
        step, b, c = mixer.x_proj.weight.data.split([RANK, STATE, STATE])
        mixer.x_proj.weight.data = torch.cat([step, c, b])
    return case.expect(
        SCAN + each(LAYERS, "mamba.layers.{}.mixer.x_proj"), ["weight-permuted", "layout"]
    )


def decay_not_loaded():
    return build(skip="A_log").expect(
        SCAN + each(LAYERS, "mamba.layers.{}.mixer.A_log"), ["weight-differs"]
    )


def skip_left_out():
    case = build()

    class NoSkip(type(mixers(case)[0])):
        def selective_scan(self, x, delta, a, b, c, d):
            states = library("mambapy.pscan").pscan(
                (delta[..., None] * a).exp(), (delta * x)[..., None] * b[:, :, None]
            )
            return (states * c[:, :, None]).sum(-1)

    rewrite(mixers(case)[1], NoSkip)
    return case.expect(SCAN[2:4], ["missing-op"])


def zero_order_hold():
    """Unlisted: B is discretised as the paper says, where the released code takes an Euler step."""
    case = build()

    class AsInThePaper(type(mixers(case)[0])):
        def selective_scan(self, x, delta, a, b, c, d):
            decay = (delta[..., None] * a).exp()
            states = library("mambapy.pscan").pscan(
                decay, (decay - 1) / a * b[:, :, None] * x[..., None]
            )
            return (states * c[:, :, None]).sum(-1) + d * x

    for mixer in mixers(case):
        rewrite(mixer, AsInThePaper)
    return case.expect(SCAN, ["unknown"])


def natural_left_pads_leak():
    """mambapy takes no mask, so pads on the left enter its convolution and its state."""
    places = SCAN + each(
        LAYERS, *(f"mamba.layers.{{}}.mixer.{name}" for name in ("in_proj", "conv1d", "x_proj"))
    )
    return build(pads=slice(6)).expect(places, ["padding", "mask", "missing-op"])


BUILDERS = [
    clean_port,
    clean_sequential_scan,
    clean_right_padded,
    kernel_flipped,
    b_and_c_swapped,
    decay_not_loaded,
    skip_left_out,
    zero_order_hold,
    natural_left_pads_leak,
]
