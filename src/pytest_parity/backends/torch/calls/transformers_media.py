"""The forms in which transformers' models take a picture or a sound: one for each of two rows.

A form is a guess from the names of a model's inputs and of its config's fields. The likeliest
comes first, and a model refuses those that are not its own.
"""

from __future__ import annotations

from typing import Any, Collection, Dict, Iterator

import numpy as np

from ....core.tensors import Array
from .transformers_inputs import parts_of, setting

Form = Dict[str, Array]

ROWS = 2
TEXT_LENGTH = 10  # of a row, without its placeholders
PICTURES = ("pixel_values", "pixel_values_images", "image_pixel_values", "flattened_patches")
VIDEOS = ("pixel_values_videos",)
SOUNDS = ("input_features", "audio_input_features", "input_values", "audio_input_ids")
# A model that takes one of these takes its picture cut into patches.
_OF_A_GRID = (
    "image_grid_thw",
    "image_grid_hw",
    "spatial_shapes",
    "target_sizes",
    "image_position_ids",
    "image_token_pooling",
)
_MERGES = ("spatial_merge_size", "merge_size", "pooling_kernel_size", "downsample_factor")
_FRAME_WIDTHS = (
    "num_mel_bins",
    "input_feat_size",
    "input_dim",
    "input_size",
    "feature_size",
    "audio_embed_dim",
    "num_chroma",
)
_MASKS_OF_SOUND = (
    "input_features_mask",
    "feature_attention_mask",
    "input_values_mask",
    "audio_input_ids_mask",
    "padding_mask",
)
_SIDE = 64  # of a picture, where any size will do
_FRAMES = 64  # of a sound: a few are left once a tower has merged 16 into one
_SAMPLES = 9600  # a multiple of the usual strides, such as 320, 1,920 and 3,200
_CODES = 6


def part_of(config: Any, *words: str) -> Any:
    """The config of the tower that one of these words names, or else the model's own."""
    named = (part for word in words for name, part in parts_of(config) if word in name)
    return next(named, config)


def picture_forms(config: Any, taken: Collection[str]) -> Iterator[Form]:
    vision = part_of(config, "vision", "visual", "image", "vq", "encoder")
    for name in filter(taken.__contains__, PICTURES):
        families = [_whole(name, config, vision), _in_patches(name, config, vision)]
        if name == "flattened_patches" or any(grid in taken for grid in _OF_A_GRID):
            families.reverse()
        for family in families:
            yield from (_with_targets(_only(taken, form), taken) for form in family)


def _with_targets(form: Form, taken: Collection[str]) -> Form:
    """A model that draws a picture lists its grid after that of the one that it is shown."""
    if "images_per_sample" not in taken or "image_grid_thw" not in form:
        return form
    grids = form["image_grid_thw"].repeat(2, axis=0)
    return {**form, "image_grid_thw": grids, "images_per_sample": np.full(ROWS, 2, "int64")}


def video_forms(config: Any, taken: Collection[str]) -> Iterator[Form]:
    vision = part_of(config, "video", "vision")
    frames = setting("num_frames", vision) or 2
    for name in filter(taken.__contains__, VIDEOS):
        yield {name: _noise(ROWS, frames, _channels(vision), *_sides(vision, config))}


def sound_forms(config: Any, taken: Collection[str]) -> Iterator[Form]:
    audio = part_of(config, "audio", "acoustic", "speech", "codec", "encoder")
    for name in filter(taken.__contains__, SOUNDS):
        for sound, length in _sounds(name, config, audio):
            masks = dict.fromkeys(_MASKS_OF_SOUND, np.ones((ROWS, length), bool))
            frames = np.full(ROWS, length, "int64")
            lengths = {
                "audio_embed_sizes": frames // (setting("time_reduction", audio) or 1),
                "chunk_sample_lengths": frames * (setting("hop_length", audio) or 1),
            }
            yield _only(taken, {name: sound, **masks, **lengths})
            # Some models want a mask of the tower's output, and do as well with none.
            if any(mask in taken for mask in masks):
                yield {name: sound}


def robot_inputs(config: Any) -> Form:
    """For a model that turns pictures and text into a robot's actions, by denoising them."""
    width = setting("max_action_dim", config)
    if not width:
        return {}
    return {
        "state": _noise(ROWS, setting("max_state_dim", config) or width),
        "noise": _noise(ROWS, setting("chunk_size", config) or 1, width),
        "timestep": np.full(ROWS, 0.5, "float32"),
    }


def _only(taken: Collection[str], form: Form) -> Form:
    return {name: value for name, value in form.items() if name in taken}


def _noise(*shape: int) -> Array:
    return np.random.RandomState(0).standard_normal(shape).astype("float32")


def _in_each_row(*numbers: int) -> Array:
    return np.array([numbers] * ROWS, "int64")


def _first_setting(names: tuple[str, ...], *configs: Any) -> Any:
    return next(filter(None, (setting(name, *configs) for name in names)), None)


def _pair(size: Any) -> tuple[int, int]:
    return (size[-2], size[-1]) if isinstance(size, (list, tuple)) else (size, size)


def _channels(vision: Any) -> int:
    return int(_first_setting(("num_channels", "in_channels"), vision) or 3)


def _sides(vision: Any, config: Any) -> tuple[int, int]:
    inner = part_of(vision, "sam", "backbone")
    size = _first_setting(("image_size", "input_size", "resolution"), vision, inner, config)
    return _pair(size or _SIDE)


def _whole(name: str, config: Any, vision: Any) -> Iterator[Form]:
    height, width = _sides(vision, config)
    picture = (_channels(vision), height, width)
    sizes = {"image_sizes": _in_each_row(height, width)}
    yield from _in_tiles(name, config, vision)
    second_tower = setting("high_res_vision_config", config)
    if second_tower:
        larger = _noise(ROWS, _channels(vision), *_sides(second_tower, config))
        yield {name: _noise(ROWS, *picture), "high_res_pixel_values": larger}
    yield {name: _noise(ROWS, *picture), **sizes}
    yield {name: _noise(ROWS, *picture)}
    # An axis for the pictures of one row, or for the frames of a video.
    several = _noise(ROWS, setting("num_frames", vision) or 1, *picture)
    yield {name: several}
    yield {name: several, "pixel_attention_mask": np.ones(several.shape[:2], bool)}


def _in_tiles(name: str, config: Any, vision: Any) -> Iterator[Form]:
    height, width = _sides(vision, config)
    picture = (_channels(vision), height, width)
    canvases = setting("image_grid_pinpoints", config)
    if canvases:  # the tiles of the smallest canvas, after a view of the whole
        tall, wide = min(canvases, key=np.prod)
        tiles = 1 + -(-tall // height) * -(-wide // width)
        yield {name: _noise(ROWS, tiles, *picture), "image_sizes": _in_each_row(tall, wide)}
    tiles = setting("max_num_tiles", vision)
    if tiles:  # padded to the most tiles that a picture may have, of which it uses the first
        yield {
            name: _noise(ROWS, 1, tiles, *picture),
            "aspect_ratio_ids": _in_each_row(1),
            "aspect_ratio_mask": _in_each_row(1, *[0] * (tiles - 1))[:, None],
        }
    if setting("crop_size", vision):  # a view of the whole, and one tile, with a mask of patches
        patches = (height // vision.patch_size, width // vision.patch_size)
        yield {
            name: _noise(ROWS, 2, *picture),
            "image_sizes": _in_each_row(height, width),
            "image_attention_mask": np.ones((ROWS, 2, *patches), "int64"),
        }


def _in_patches(name: str, config: Any, vision: Any) -> Iterator[Form]:
    patch = _first_setting(("model_patch_size", "patch_size"), vision, config)
    merge = _pair(_first_setting(_MERGES, vision, config) or 2)[0]
    if setting("adapter_config", config) and patch:
        yield _pooled_by_index(name, _sides(vision, config)[0] // patch, patch, _channels(vision))
    # A tower may merge its patches twice. The grid is not square, so that its axes can be told.
    for block in (merge, 2 * merge):
        rows, columns = 2 * block, block * max(3, _past_a_window(vision, patch, block))
        for patches in _patch_layouts(rows, columns, patch, merge, vision):
            yield {name: patches, **_of_a_grid(rows, columns, merge)}


def _past_a_window(vision: Any, patch: Any, block: int) -> int:
    """The blocks of patches that make a picture wider than a window of its tower's attention."""
    window = setting("window_size", vision)  # in pixels
    if type(window) is not int or not patch:
        return 0
    return window // (_pair(patch)[1] * block) + 1


def _pooled_by_index(name: str, side: int, patch: int, channels: int) -> Form:
    """One crop of `side` patches each way, and the indices of the four that make each token."""
    half = side // 2
    indices = np.arange(side * side, dtype="int64").reshape(side, side)[: 2 * half, : 2 * half]
    blocks = indices.reshape(half, 2, half, 2).swapaxes(1, 2).reshape(-1, 4)
    return {
        name: _noise(ROWS, side * side, channels * patch * patch),
        "image_token_pooling": np.tile(blocks, (ROWS, 1)),
        "image_grids": _in_each_row(half, half, 0, 0),
        "image_num_crops": np.ones(ROWS, "int64"),
        # Of three axes, where the first is time.
        "image_position_ids": np.pad(_patch_positions(side, side), ((0, 0), (0, 0), (1, 0))),
    }


def _patch_positions(rows: int, columns: int) -> Array:
    y, x = np.indices((rows, columns), "int64").reshape(2, -1)
    return np.tile(np.stack([x, y], axis=-1), (ROWS, 1, 1))


def _patch_layouts(rows: int, columns: int, patch: Any, merge: int, vision: Any) -> Iterator[Array]:
    count, channels = rows * columns, _channels(vision)
    width = setting("patch_embed_hidden_size", vision)
    if width:  # each patch starts with its row and its column, counted from 1
        places = np.tile(np.indices((rows, columns)).reshape(2, -1).T + 1, (ROWS, 1, 1))
        yield np.concatenate([places.astype("float32"), _noise(ROWS, count, width)], axis=-1)
    if not patch:
        return
    side = _pair(patch)[0]
    frames = _first_setting(("temporal_patch_size", "patch_temporal"), vision) or 1
    yield _noise(ROWS * count, channels * frames * side * side)
    yield _noise(ROWS, count, channels * frames * side * side)
    yield _noise(ROWS * count, channels, side, side)
    yield _noise(ROWS * count, frames, side, side, channels)
    yield _noise(ROWS * count, merge * side, merge * side, channels)
    yield _noise(1, channels, side, ROWS * count * side)


def _of_a_grid(rows: int, columns: int, merge: int) -> Form:
    """What may go with the patches, under each name that it has."""
    sides = _in_each_row(rows, columns)
    return {
        **dict.fromkeys(("image_grid_hw", "spatial_shapes", "target_sizes"), sides),
        "image_grid_thw": _in_each_row(1, rows, columns),
        "image_merge_sizes": np.full(ROWS, merge, "int64"),
        "image_position_ids": _patch_positions(rows, columns),
        "pixel_attention_mask": np.ones((ROWS, rows * columns), "int64"),
    }


def _sounds(name: str, config: Any, audio: Any) -> Iterator[tuple[Array, int]]:
    """Each with its length in time."""
    if name == "input_values":
        yield _noise(ROWS, _SAMPLES), _SAMPLES
        yield _noise(ROWS, 1, _SAMPLES), _SAMPLES
        return
    if name == "audio_input_ids":  # a code from each of several books, for each frame
        books = _first_setting(("num_codebooks", "n_mel_bins"), audio) or 1
        size = _first_setting(("codebook_size", "mel_vocab_size"), audio) or 2
        yield np.random.RandomState(0).randint(size, size=(ROWS, _CODES, books)), _CODES
        return
    width = _first_setting(_FRAME_WIDTHS, audio, config) or 128
    width *= setting("num_stacked_frames", audio) or 1
    positions = setting("max_source_positions", audio)
    if positions:  # as Whisper does: exactly two frames for each position
        yield _noise(ROWS, width, 2 * positions), 2 * positions
    frames = _FRAMES
    half_chunk = setting("n_window", audio)
    if half_chunk:  # whole chunks, and one more than its attention spans
        frames = 2 * half_chunk + (setting("n_window_infer", audio) or 2 * half_chunk)
    per_token = setting("audio_length_per_tok", config)
    if per_token:  # the sound is added to the text, token by token
        frames = per_token * TEXT_LENGTH
    yield _noise(ROWS, frames, width), frames
    yield _noise(ROWS, width, frames), frames
    yield _noise(ROWS, 1, frames, width), frames
