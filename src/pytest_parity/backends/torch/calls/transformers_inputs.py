"""The shapes and sizes of a transformers model's inputs, as far as its config tells them."""

from __future__ import annotations

from typing import Any

from ...conventions import Slot

# The width of one frame of sound, as w2v-BERT, Speech2Text and other models name it.
_FRAME_WIDTHS = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
# Our name for each special token, and the config's.
_SPECIAL_TOKENS = {"pad": "pad", "bos": "bos", "eos": "eos", "start": "decoder_start"}


def usual_slots(config: Any) -> list[Slot]:
    """Every input that is known here, whether or not this model takes it. Main ones come first."""
    text = text_config(config)
    # FSMT has a vocabulary for each of its two languages.
    source_size = setting("src_vocab_size", config) or setting("vocab_size", text) or 0
    # CANINE has none: it takes any character, and hashes it into one of these.
    source_size = source_size or setting("num_hash_buckets", config) or 0
    target_size = setting("tgt_vocab_size", config) or setting("vocab_size", text) or 0
    return [
        Slot("input_ids", "tokens", (None, None), "int64", size=source_size),
        _pixel_values(config),
        _input_values(config),
        _input_features(config),
        Slot("decoder_input_ids", "target", (None, None), "int64", size=target_size),
        _token_type_ids(text),
    ]


def special_ids(config: Any) -> dict[str, int]:
    text = text_config(config)
    ids = {}
    for name, stated_as in _SPECIAL_TOKENS.items():
        value = setting(f"{stated_as}_token_id", config, text)
        if type(value) is int and value >= 0:
            ids[name] = value
    return ids


def longest_text(config: Any) -> int:
    """0 if there is no limit, which XLNet's config gives as -1."""
    return max(setting("max_position_embeddings", text_config(config)) or 0, 0)


def text_config(config: Any) -> Any:
    if not hasattr(config, "get_text_config"):
        return config
    try:
        return config.get_text_config()
    except ValueError:  # it has two, as MusicGen does. `input_ids` go to the encoder's
        return getattr(config, "text_encoder", config)


def parts_of(config: Any) -> list[tuple[str, Any]]:
    """The configs within one, by name: its own first, and then theirs."""
    parts = [(name, part) for name, part in vars(config).items() if hasattr(part, "model_type")]
    return parts + [inner for _, part in parts for inner in parts_of(part)]


def setting(name: str, *configs: Any) -> Any:
    """From the first of these configs that has it, or None."""
    values = (getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _pixel_values(config: Any) -> Slot:
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    size = getattr(vision, "image_size", None)
    sides = tuple(size[-2:]) if isinstance(size, (list, tuple)) else (size, size)
    image = (getattr(vision, "num_channels", 3), *sides)
    if hasattr(vision, "num_frames"):  # a video
        return Slot("pixel_values", "image", (None, vision.num_frames, *image))
    return Slot("pixel_values", "image", (None, *image))


def _input_values(config: Any) -> Slot:
    bins = setting("num_mel_bins", config)
    # The Audio Spectrogram Transformer takes a spectrogram under this name.
    if bins and hasattr(config, "max_length") and not config.is_encoder_decoder:
        return Slot("input_values", "features", (None, config.max_length, bins))
    if hasattr(config, "codebook_size"):  # a codec, such as EnCodec, has an axis of channels
        return Slot("input_values", "waveform", (None, 1, None))
    return Slot("input_values", "waveform", (None, None))


def _input_features(config: Any) -> Slot:
    bins = setting("num_mel_bins", config)
    # Whisper takes time on the last axis, and exactly two frames for each of its positions.
    if bins and hasattr(config, "max_source_positions"):
        return Slot("input_features", "features", (None, bins, 2 * config.max_source_positions))
    configs = [config, *(part for _, part in parts_of(config))]  # its encoder may have its own
    widths = (setting(name, *configs) for name in _FRAME_WIDTHS)
    return Slot("input_features", "features", (None, None, next(filter(None, widths), None)))


def _token_type_ids(text: Any) -> Slot:
    types = setting("type_vocab_size", text) or 0
    if types > 1:
        return Slot("token_type_ids", "types", (None, None), "int64")
    return Slot("token_type_ids", "other")  # there is no second segment to try
