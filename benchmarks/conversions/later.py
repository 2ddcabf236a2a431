"""Pairs that are held out while the converter is developed."""

import contextlib
import io

import numpy as np
import torch

from ._tools import (
    VOCAB,
    arrays,
    load,
    logits,
    normal,
    plain,
    random_keras,
    random_torch,
    random_tree,
    renamed,
    tokens,
)
from .pair import Pair, register


@register
def later_keras():
    """Plain, depthwise and squeeze-excite kernels in another layout, and batch norms."""
    from efficientnet_pytorch import EfficientNet
    from efficientnet_pytorch.utils import efficientnet

    # Only this builder takes a width and a depth; the public ones are B0 to B7.
    from keras.src.applications.efficientnet import EfficientNet as KerasEfficientNet

    # Any narrower and the first block keeps its width, where only Keras adds a shortcut.
    source = EfficientNet(*efficientnet(0.4, 0.3, num_classes=10))
    target = KerasEfficientNet(
        0.4,
        0.3,
        64,
        weights=None,
        input_shape=(64, 64, 3),
        classes=10,
        classifier_activation=None,
    )
    # The input's normalisation is preprocessing, which stays the identity.
    layers = [layer for layer in target.layers if layer.weights][1:]
    for layer in layers:
        random_keras(layer, conv_gain=1.3)

    def by_hand(source, target):
        # Both sides list their weights in the order of use.
        values = (x for name, x in arrays(source).items() if "num_batches" not in name)
        for layer in [layer for layer in target.layers if layer.weights][1:]:
            axes = (2, 3, 0, 1) if layer.name.endswith("dwconv") else (2, 3, 1, 0)
            for weight, x in zip(layer.weights, values):
                weight.assign(x.transpose(axes) if x.ndim == 4 else x.T)

    def channels_first(model, images):
        return model(images.permute(0, 3, 1, 2))

    def from_pixels(model, images):
        return model(255 * images)

    inputs = normal(2, 64, 64, 3), normal(3, 64, 64, 3)
    source = random_torch(source, conv_gain=1.5)
    return Pair(source, target, *inputs, channels_first, from_pixels, by_hand)


@register
def later_flax():
    """Four gates fused in both directions of an LSTM, whose two biases are summed into one."""
    import jax.numpy as jnp
    from flax import nnx

    rngs = nnx.Rngs(0)
    source = torch.nn.LSTM(12, 16, num_layers=2, batch_first=True, bidirectional=True)

    def direction(width):
        return nnx.RNN(nnx.OptimizedLSTMCell(width, 16, rngs=rngs))

    target = nnx.Sequential(*(nnx.Bidirectional(direction(n), direction(n)) for n in (12, 32)))
    params = nnx.state(target, nnx.Param)
    nnx.replace_by_pure_dict(params, random_tree(nnx.to_pure_dict(params)))
    nnx.update(target, params)

    def by_hand(source, target):
        old = arrays(source)
        for i, layer in enumerate(target.layers):
            for key, rnn in {
                f"l{i}": layer.forward_rnn,
                f"l{i}_reverse": layer.backward_rnn,
            }.items():
                cell = rnn.cell
                cell.dense_i.kernel[...] = jnp.asarray(old[f"weight_ih_{key}"].T)
                cell.dense_h.kernel[...] = jnp.asarray(old[f"weight_hh_{key}"].T)
                cell.dense_h.bias[...] = jnp.asarray(old[f"bias_ih_{key}"] + old[f"bias_hh_{key}"])

    def sequence(model, x):
        return model(x)[0]

    inputs = normal(2, 10, 12), normal(3, 17, 12)
    return Pair(random_torch(source), target, *inputs, sequence, plain, by_hand)


@register
def later_torch_1():
    """Attention's 1x1 convolutions become linear layers, and the levels are in reverse order."""
    from diffusers.models.autoencoders.vae import Decoder
    from taming.modules.diffusionmodules import model as taming

    with contextlib.redirect_stdout(io.StringIO()):  # it prints the shape of its latent
        source = taming.Decoder(
            ch=32,
            out_ch=3,
            ch_mult=(1, 2),
            num_res_blocks=1,
            attn_resolutions=(),
            in_channels=3,
            resolution=12,
            z_channels=4,
        )
    target = Decoder(4, 3, ("UpDecoderBlock2D",) * 2, (32, 64), layers_per_block=1)

    def by_hand(source, target):
        state = renamed(
            arrays(source),
            (r"^up\.(\d)", lambda match: f"up_blocks.{1 - int(match[1])}"),
            (r"\.block\.", ".resnets."),
            ("upsample", "upsamplers.0"),
            ("nin_shortcut", "conv_shortcut"),
            (r"mid\.block_(\d)", lambda match: f"mid_block.resnets.{int(match[1]) - 1}"),
            ("attn_1.norm", "attn_1.group_norm"),
            ("mid.attn_1", "mid_block.attentions.0"),
            (r"\.([qkv])\.", r".to_\1."),
            ("proj_out", "to_out.0"),
            ("norm_out", "conv_norm_out"),
        )
        load(target, {k: np.squeeze(x) if ".to_" in k else x for k, x in state.items()})

    source, target = random_torch(source, conv_gain=1), random_torch(target, conv_gain=1)
    return Pair(source, target, normal(2, 4, 6, 6), normal(1, 4, 8, 10), plain, plain, by_hand)


@register
def later_torch_2():
    """A state-space model's bare A and D, a depthwise kernel, and a tied head made separate."""
    from mambapy import mamba
    from transformers import MambaConfig, MambaForCausalLM

    config = MambaConfig(vocab_size=VOCAB, hidden_size=32, state_size=8, num_hidden_layers=2)
    # mambapy's own language model imports CUDA kernels.
    target = torch.nn.Sequential(
        torch.nn.Embedding(VOCAB, 32),
        mamba.Mamba(mamba.MambaConfig(d_model=32, n_layers=2, d_state=8)),
        mamba.RMSNorm(32),
        torch.nn.Linear(32, VOCAB, bias=False),
    )

    def by_hand(source, target):
        rules = ("embeddings", "0"), ("layers", "1.layers"), ("norm_f", "2"), ("lm_head", "3")
        load(target, renamed(arrays(source), (r"backbone\.", ""), *rules))

    source, target = random_torch(MambaForCausalLM(config)), random_torch(target)
    return Pair(source, target, tokens(2, 12), tokens(3, 17), logits, plain, by_hand)
