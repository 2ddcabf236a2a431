"""A small random VAE decoder: diffusers, one image at a time, against KerasHub on the whole batch.

The reference attends with linear layers and one fused call. The port has its channels last, and
attends with convolutions of size 1 and two einsums.
"""

from benchmarks.independent.calls import as_torch
from benchmarks.independent.case import Case
from benchmarks.independent.further._keras import keras_hub_module, kernel_to_keras
from benchmarks.independent.support import library, normal, randomise

# KerasHub has 32 groups. In a group of one channel, the bias before the norm would not matter.
WIDTHS = (64, 96)
LATENT = (4, 5, 4)


def ref_call(model, latents):
    return model.decode(as_torch(latents, model).permute(0, 3, 1, 2)).sample.permute(0, 2, 3, 1)


def cand_call(model, latents):
    return model(latents)


def make_reference():
    model = library("diffusers").AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=WIDTHS,
        layers_per_block=1,
        latent_channels=LATENT[-1],
        use_post_quant_conv=False,
    )
    model.enable_slicing()
    return randomise(model)


def counterparts(ref, cand):
    """Each of the reference's layers that has weights, with the port's."""
    yield ref.conv_in, cand.input_projection
    yield ref.up_blocks[0].upsamplers[0].conv, cand.upsamples[1]
    yield ref.conv_norm_out, cand.output_norm
    yield ref.conv_out, cand.output_projection

    attention = ref.mid_block.attentions[0]
    yield attention.group_norm, cand.mid_attention.group_norm
    yield attention.to_q, cand.mid_attention.query_conv2d
    yield attention.to_k, cand.mid_attention.key_conv2d
    yield attention.to_v, cand.mid_attention.value_conv2d
    yield attention.to_out[0], cand.mid_attention.output_conv2d

    resnets = [resnet for stage in (ref.mid_block, *ref.up_blocks) for resnet in stage.resnets]
    blocks = [cand.mid_block_0, cand.mid_block_1, *cand.blocks]
    for resnet, block in zip(resnets, blocks, strict=True):
        for name in ("norm1", "conv1", "norm2", "conv2"):
            yield getattr(resnet, name), getattr(block, name)
        if block.has_residual_projection:
            yield resnet.conv_shortcut, block.residual_projection


def port(reference):
    import keras

    decoder = keras_hub_module("vae.vae_layers").VAEDecoder(WIDTHS[::-1], (2, 2), name="decoder")
    model = keras.Sequential([keras.Input(LATENT), decoder])
    for module, layer in counterparts(reference.decoder, decoder):
        weight = kernel_to_keras(module.weight.detach().numpy())
        layer.set_weights([weight.reshape(layer.weights[0].shape), module.bias.detach().numpy()])
    return model


def build():
    reference = make_reference()
    return Case(reference, port(reference), (normal(3, *LATENT),), ref_call, cand_call)


def decoder_of(case):
    return case.candidate.get_layer("decoder")


def in_attention(case, causes):
    """Keras numbers each softmax layer by itself, so its name has to be read."""
    softmax = decoder_of(case).mid_attention.softmax.name
    return case.expect(["mid_attention", softmax, "output_conv2d"], causes)


def clean_port():
    return build()


def clean_scale_folded_into_queries():
    """The query's weights, and so its values, differ from the reference's by a factor."""
    case = build()
    attention = decoder_of(case).mid_attention
    for weight in attention.query_conv2d.weights:
        weight.assign(weight * attention._inverse_sqrt_filters)
    attention._inverse_sqrt_filters = 1.0
    return case


def queries_and_keys_exchanged():
    case = build()
    attention = decoder_of(case).mid_attention
    queries = attention.query_conv2d.get_weights()
    attention.query_conv2d.set_weights(attention.key_conv2d.get_weights())
    attention.key_conv2d.set_weights(queries)
    return case.expect(["query_conv2d", "key_conv2d"], ["weight-permuted"])


def kernel_height_for_width():
    case = build()
    kernel = decoder_of(case).upsamples[1].kernel
    kernel.assign(kernel.numpy().swapaxes(0, 1))
    return case.expect(["upsample_0_conv"], ["weight-transposed"])


def shortcut_bias_not_loaded():
    case = build()
    bias = decoder_of(case).blocks[2].residual_projection.bias
    bias.assign(bias * 0)
    return case.expect(["residual_projection"], ["weight-differs", "offset"])


def default_epsilon():
    case = build()
    decoder_of(case).output_norm.epsilon = 1e-3
    return case.expect(["output_norm"], ["norm-epsilon"])


def bilinear_upsampling():
    """Unlisted: the image is enlarged by interpolation, where the reference repeats each pixel."""
    case = build()
    decoder_of(case).upsamples[0].interpolation = "bilinear"
    return case.expect(["upsample_0", "upsample_0_conv"], ["unknown", "wrong-op"])


def softmax_over_the_queries():
    case = build()
    decoder_of(case).mid_attention.softmax.axis = 1
    return in_attention(case, ["layout"])


BUILDERS = [
    clean_port,
    clean_scale_folded_into_queries,
    queries_and_keys_exchanged,
    kernel_height_for_width,
    shortcut_bias_not_loaded,
    default_epsilon,
    bilinear_upsampling,
    softmax_over_the_queries,
]
