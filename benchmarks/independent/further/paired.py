"""A small random LightGlue, which matches the keypoints of two images: kornia's and transformers'.

The reference takes a pair of images at a time, and runs each block on one image and then on the
other, each with its own number of points. It fuses Q, K and V, and its cross attention has one
layer for queries and keys. The port pads all the images into one batch, with a mask as a side
input, and finds each image's partner by flipping that batch.
"""

import numpy as np
import torch

from benchmarks.independent.calls import as_torch, call_torch, rewrite
from benchmarks.independent.case import Case
from benchmarks.independent.support import each, library, loaded, normal, randomise, renamed

LAYERS, WIDTH, HEADS, DESCRIPTOR = 2, 32, 4, 20
IMAGE_WIDTH, IMAGE_HEIGHT = 64, 48
COUNTS = ((11, 7), (6, 9))  # the points in the two images of each pair
LAYER = "transformer_layers.{}"
NO_EARLY_EXIT = {"depth_confidence": -1.0, "width_confidence": -1.0}
NAMES = {
    r"^input_proj": "input_projection",
    r"^posenc\.Wr": "positional_encoder.projector",
    r"^transformers": "transformer_layers",
    r"^log_assignment": "match_assignment_layers",
    r"final_proj": "final_projection",
    r"token\.0": "token",
    r"_attn\.ffn\.0": "_mlp.fc1",
    r"_attn\.ffn\.1": "_mlp.layer_norm",
    r"_attn\.ffn\.3": "_mlp.fc2",
    r"_attn\.": "_attention.",
    r"out_proj|to_out": "o_proj",
    r"to_v": "v_proj",
}


def ref_call(model, points, descriptors, real):
    """The score of each point's match, which is 0 for a point that has none."""
    points, descriptors, real = (as_torch(value, model) for value in (points, descriptors, real))
    size = torch.tensor([[IMAGE_WIDTH, IMAGE_HEIGHT]])
    rows = []
    for pair, counts in enumerate(real.sum(dim=-1).tolist()):
        images = {
            f"image{side}": {
                "keypoints": points[None, pair, side, :count],
                "descriptors": descriptors[None, pair, side, :count],
                "image_size": size,
            }
            for side, count in enumerate(counts)
        }
        result = model(images)
        for side, count in enumerate(counts):
            scores = result[f"matching_scores{side}"][0]
            rows.append(torch.nn.functional.pad(scores, (0, real.shape[-1] - count)))
    return torch.stack(rows).reshape(real.shape)


def make_reference():
    model = library("kornia.feature.lightglue", without="kornia_rs").LightGlue(
        features=None,
        input_dim=DESCRIPTOR,
        descriptor_dim=WIDTH,
        n_layers=LAYERS,
        num_heads=HEADS,
        **NO_EARLY_EXIT,
    )
    randomise(model)
    model.posenc.Wr.weight.data *= 3  # angles of a few radians across an image
    return model


def make_candidate(**changes):
    from transformers import LightGlueConfig, LightGlueForKeypointMatching, SuperPointConfig

    class Matcher(LightGlueForKeypointMatching):
        """It is given its keypoints, as kornia's model is, and does not detect them."""

        def forward(self, points, descriptors, real):
            results = self._match_image_pair(points, descriptors, IMAGE_HEIGHT, IMAGE_WIDTH, real)
            return results[1].reshape(real.shape)

    torch.manual_seed(0)  # a weight that is skipped keeps its initial values
    config = LightGlueConfig(
        keypoint_detector_config=SuperPointConfig(descriptor_decoder_dim=DESCRIPTOR),
        descriptor_dim=WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        attn_implementation="eager",
        **NO_EARLY_EXIT,
        **changes,
    )
    model = Matcher(config)
    del model.keypoint_detector
    return model


def split_every_third(fused):
    return [fused[part::3] for part in range(3)]


def split_in_thirds(fused):
    return fused.chunk(3)


def converted(reference, split):
    state = {}
    for name, weight in renamed(dict(reference.named_parameters()), NAMES).items():
        if "Wqkv" in name:
            for letter, part in zip("qkv", split(weight)):
                state[name.replace("Wqkv", f"{letter}_proj")] = part
        elif "to_qk" in name:
            for letter in "qk":
                state[name.replace("to_qk", f"{letter}_proj")] = weight
        else:
            state[name] = weight
    return state


def make_inputs(slots):
    """The second image of a pair has the first one's points again, with noise and in reverse."""
    real = np.arange(slots) < np.array(COUNTS)[..., None]
    shares = np.random.default_rng(2).uniform(0.1, 0.7, (*real.shape, 2))
    points = (shares * (IMAGE_WIDTH, IMAGE_HEIGHT)).astype(np.float32)
    descriptors = normal(*real.shape, DESCRIPTOR)
    for pair, counts in enumerate(COUNTS):
        shared = min(counts)
        first, second = descriptors[pair, :, :shared]
        second[:] = first[::-1] + 0.5 * second
    return points, descriptors, real


def build(slots=11, split=split_every_third, skip=None, **changes):
    reference = make_reference()
    candidate = loaded(make_candidate(**changes), converted(reference, split), skip)
    points, descriptors, real = make_inputs(slots)
    return Case(reference, candidate, (points, descriptors, real), ref_call, call_torch, real)


def in_layers(*ends):
    return each(LAYERS, *(LAYER + end for end in ends))


def clean_port():
    return build()


def clean_every_image_padded():
    return build(slots=16)


def qkv_split_in_thirds():
    """kornia has the rows of Q, K and V by turns."""
    ends = [".self_attention", *(f".self_attention.{letter}_proj" for letter in "qkv")]
    return build(split=split_in_thirds).expect(in_layers(*ends), ["weight-permuted", "layout"])


def cross_keys_not_loaded():
    """The layer that the reference shares between queries and keys is copied to the first alone."""
    case = build(skip=r"cross_attention\.k_proj")
    return case.expect(in_layers(".cross_attention.k_proj"), ["weight-differs"])


def relu_as_in_superglue():
    places = in_layers(".self_mlp.activation_fn", ".cross_mlp.activation_fn")
    return build(hidden_act="relu").expect(places, ["activation"])


def points_as_row_and_column():
    """The position encoder takes (y, x), and its weights are for (x, y)."""
    case = build()
    encoder = case.candidate.positional_encoder

    class RowFirst(type(encoder)):
        def forward(self, keypoints, **options):
            return super().forward(keypoints.flip(-1), **options)

    rewrite(encoder, RowFirst)
    places = ["positional_encoder", "positional_encoder.projector"]
    return case.expect(places, ["layout", "extra-op", "weight-permuted"])


def cross_attention_with_its_own_mask():
    """The keys come from the other image, and their mask from this one."""
    case = build()
    attentions = [layer.cross_attention for layer in case.candidate.transformer_layers]

    class OwnMask(type(attentions[0])):
        def forward(self, hidden_states, encoder_attention_mask, **options):
            own = encoder_attention_mask.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
            return super().forward(hidden_states, encoder_attention_mask=own, **options)

    for attention in attentions:
        rewrite(attention, OwnMask)
    places = in_layers(".cross_attention", ".cross_attention.o_proj")
    return case.expect(places, ["mask", "padding"])


def norm_left_out_of_the_cross_mlp():
    case = build()
    mlps = [layer.cross_mlp for layer in case.candidate.transformer_layers]

    class Plain(type(mlps[0])):
        def forward(self, hidden_states):
            return self.fc2(self.activation_fn(self.fc1(hidden_states)))

    for mlp in mlps:
        rewrite(mlp, Plain)
        del mlp.layer_norm
    return case.expect(in_layers(".cross_mlp", ".cross_mlp.activation_fn"), ["missing-op"])


BUILDERS = [
    clean_port,
    clean_every_image_padded,
    qkv_split_in_thirds,
    cross_keys_not_loaded,
    relu_as_in_superglue,
    points_as_row_and_column,
    cross_attention_with_its_own_mask,
    norm_left_out_of_the_cross_mlp,
]
