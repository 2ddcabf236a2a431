"""A small random Segment Anything: the segment-anything package against transformers.

The reference decodes each image's prompts in a call of their own. The port decodes the whole batch
at once, with an axis for the prompts. The points and their labels are side inputs.
"""

from functools import partial

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed, swap

LAYERS, WIDTH, HEADS, WINDOW = 2, 32, 2, 4
SIZE, PATCH = 24, 4
IMAGES, PROMPTS, POINTS = 2, 3, 2
NO_POINT = -10  # the label with which transformers pads its prompts
NAMES = {
    r"^image_encoder": "vision_encoder",
    r"\.blocks\.": ".layers.",
    r"patch_embed\.proj": "patch_embed.projection",
    r"neck\.0": "neck.conv1",
    r"neck\.1": "neck.layer_norm1",
    r"neck\.2": "neck.conv2",
    r"neck\.3": "neck.layer_norm2",
    r"\.norm": ".layer_norm",
    r"pe_layer\..*": "shared_embedding.positional_embedding",
    r"point_embeddings": "point_embed",
    r"mask_downscaling\.0": "mask_embed.conv1",
    r"mask_downscaling\.1": "mask_embed.layer_norm1",
    r"mask_downscaling\.3": "mask_embed.conv2",
    r"mask_downscaling\.4": "mask_embed.layer_norm2",
    r"mask_downscaling\.6": "mask_embed.conv3",
    r"output_upscaling\.0": "upscale_conv1",
    r"output_upscaling\.1": "upscale_layer_norm",
    r"output_upscaling\.3": "upscale_conv2",
    r"(mlps\.\d|head)\.layers\.0": r"\1.proj_in",
    r"(mlps\.\d|head)\.layers\.1": r"\1.layers.0",
    r"(mlps\.\d|head)\.layers\.2": r"\1.proj_out",
}


def ref_call(model, images, points, labels):
    images, points, labels = (as_torch(value, model) for value in (images, points, labels))
    is_real = labels[:, :, 0] != NO_POINT
    records = [
        {
            "image": images[item],
            "original_size": (SIZE, SIZE),
            "point_coords": points[item, is_real[item]],
            "point_labels": labels[item, is_real[item]],
        }
        for item in range(len(images))
    ]
    masks = [result["low_res_logits"] for result in model(records, multimask_output=True)]
    return torch.nn.utils.rnn.pad_sequence(masks, batch_first=True)


def cand_call(model, images, points, labels):
    images, points, labels = (as_torch(value, model) for value in (images, points, labels))
    return model(images, input_points=points, input_labels=labels).pred_masks


def original():
    parts = library("segment_anything.modeling", "torchvision")
    grid = SIZE // PATCH
    torch.manual_seed(0)  # the frequencies of the positions are a random buffer
    image_encoder = parts.ImageEncoderViT(
        img_size=SIZE,
        patch_size=PATCH,
        embed_dim=WIDTH,
        depth=LAYERS,
        num_heads=HEADS,
        out_chans=WIDTH,
        norm_layer=partial(torch.nn.LayerNorm, eps=1e-6),
        use_rel_pos=True,
        window_size=WINDOW,
        global_attn_indexes=(1,),
    )
    prompt_encoder = parts.PromptEncoder(WIDTH, (grid, grid), (SIZE, SIZE), mask_in_chans=16)
    mask_decoder = parts.MaskDecoder(
        transformer_dim=WIDTH,
        transformer=parts.TwoWayTransformer(LAYERS, WIDTH, HEADS, mlp_dim=48),
        iou_head_hidden_dim=WIDTH,
    )
    model = parts.Sam(
        image_encoder, prompt_encoder, mask_decoder, pixel_mean=[0.0] * 3, pixel_std=[1.0] * 3
    )
    randomise(model)
    image_encoder.pos_embed.data *= grid  # `randomise` takes the whole table for one fan-in
    return model


def port(reference, decoder_epsilon=1e-5):
    from transformers import SamConfig, SamModel

    config = SamConfig(
        vision_config={
            "hidden_size": WIDTH,
            "output_channels": WIDTH,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "image_size": SIZE,
            "patch_size": PATCH,
            "window_size": WINDOW,
            "global_attn_indexes": [1],
            "num_pos_feats": WIDTH // 2,
        },
        prompt_encoder_config={"hidden_size": WIDTH, "image_size": SIZE, "patch_size": PATCH},
        mask_decoder_config={
            "hidden_size": WIDTH,
            "mlp_dim": 48,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "iou_head_hidden_dim": WIDTH,
            "layer_norm_eps": decoder_epsilon,
        },
    )
    state = renamed(reference.state_dict(), NAMES)
    frequencies = state["prompt_encoder.shared_embedding.positional_embedding"]
    state["shared_image_embedding.positional_embedding"] = frequencies
    return loaded(SamModel(config), state)


def build(absent_prompts=0, **changes):
    reference = original()
    random = np.random.default_rng(2)
    points = random.uniform(0, SIZE - 1, (IMAGES, PROMPTS, POINTS, 2)).astype(np.float32)
    labels = random.integers(0, 2, (IMAGES, PROMPTS, POINTS))
    labels[:, :, 0] = 1  # each prompt starts with a click on its object
    labels[1, PROMPTS - absent_prompts :] = NO_POINT
    mask = labels[:, :, 0] != NO_POINT if absent_prompts else None
    inputs = (normal(IMAGES, 3, SIZE, SIZE), points, labels)
    return Case(reference, port(reference, **changes), inputs, ref_call, cand_call, mask)


def clean_port():
    return build()


def clean_fewer_prompts():
    """The second image has one prompt. The port decodes two pads that the reference never sees."""
    return build(absent_prompts=2)


def relative_rows_for_columns():
    """In the global attention, the tables of relative heights and widths are exchanged."""
    case = build()
    attention = case.candidate.vision_encoder.layers[1].attn
    heights, widths = attention.rel_pos_h.data, attention.rel_pos_w.data
    attention.rel_pos_h.data, attention.rel_pos_w.data = widths, heights
    place = "vision_encoder.layers.1.attn"
    return case.expect([place, f"{place}.rel_pos_h", f"{place}.rel_pos_w"], ["weight-permuted"])


def click_embeddings_exchanged():
    """A click on the object gets the embedding of a click on the background, and the reverse."""
    case = build()
    embeddings = case.candidate.prompt_encoder.point_embed
    swap(embeddings[0], embeddings[1])
    # The prompt encoder reads the two weights itself, and never calls their modules.
    places = ["prompt_encoder", *each(2, "prompt_encoder.point_embed.{}")]
    return case.expect(places, ["weight-permuted"])


def upscaling_height_for_width():
    case = build()
    conv = case.candidate.mask_decoder.upscale_conv2
    conv.weight.data = conv.weight.data.transpose(2, 3).contiguous()
    return case.expect(["mask_decoder.upscale_conv2"], ["weight-transposed", "weight-permuted"])


def natural_decoder_epsilon():
    """transformers' default for the decoder's norms is 1e-6, and the original has torch's 1e-5."""
    norms = [f"mask_decoder.transformer.layers.{{}}.layer_norm{number}" for number in range(1, 5)]
    return build(decoder_epsilon=1e-6).expect(each(LAYERS, *norms), ["norm-epsilon"])


def clicks_centred_twice():
    """The half that moves a click to the middle of its pixel is added twice."""
    case = build()

    class CentredTwice(type(case.candidate.prompt_encoder)):
        def _embed_points(self, points, labels, pad):
            return super()._embed_points(points + 0.5, labels, pad)

    rewrite(case.candidate.prompt_encoder, CentredTwice)
    places = ["prompt_encoder", "prompt_encoder.shared_embedding"]
    return case.expect(places, ["shift", "offset", "extra-op"])


def images_tiled_not_repeated():
    """The images go to the prompts as 0, 1, 0, 1, 0, 1, and not as 0, 0, 0, 1, 1, 1."""
    case = build()

    class Tiled(type(case.candidate.mask_decoder)):
        def forward(
            self,
            image_embeddings,
            image_positional_embeddings,
            sparse_prompt_embeddings,
            dense_prompt_embeddings,
            **options,
        ):
            images, prompts = sparse_prompt_embeddings.shape[:2]
            results = super().forward(
                image_embeddings.repeat(prompts, 1, 1, 1),
                image_positional_embeddings.repeat(prompts, 1, 1, 1),
                sparse_prompt_embeddings.flatten(0, 1)[:, None],
                dense_prompt_embeddings.repeat(prompts, 1, 1, 1),
                **options,
            )
            return tuple(result[:, 0].unflatten(0, (images, prompts)) for result in results)

    rewrite(case.candidate.mask_decoder, Tiled)
    return case.expect(["mask_decoder", "mask_decoder.transformer"], ["layout"])


BUILDERS = [
    clean_port,
    clean_fewer_prompts,
    relative_rows_for_columns,
    click_embeddings_exchanged,
    upscaling_height_for_width,
    natural_decoder_epsilon,
    clicks_centred_twice,
    images_tiled_not_repeated,
]
