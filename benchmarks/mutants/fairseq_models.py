"""Small fairseq models with seeded weights. This module is imported in fairseq's interpreter."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch

_SIZES = "--{0}-layers 2 --{0}-embed-dim 32 --{0}-ffn-embed-dim 64 --{0}-attention-heads 4 ".format
_TEXT = {
    "translation": _SIZES("encoder") + _SIZES("decoder") + "--task translation --arch transformer "
    "-s en -t de",
    "bart": _SIZES("encoder") + _SIZES("decoder") + "--task translation --arch bart_base -s en "
    "-t en --max-source-positions 64 --max-target-positions 64",
    "roberta": _SIZES("encoder") + "--task masked_lm --arch roberta_base --max-positions 64",
    "opt": _SIZES("decoder") + "--task language_modeling --arch transformer_lm "
    "--decoder-learned-pos --share-decoder-input-output-embed --no-scale-embedding "
    "--tokens-per-sample 64 --decoder-input-dim 32 --decoder-output-dim 32",
}  # fmt: skip
_SPEECH = {
    "encoder_layers": 2,
    "encoder_embed_dim": 32,
    "encoder_ffn_embed_dim": 64,
    "encoder_attention_heads": 4,
    "conv_feature_layers": "[(16, 10, 5), (16, 3, 2), (16, 2, 2)]",
    "conv_pos": 8,
    "conv_pos_groups": 4,
}


def build(kind: str) -> Any:
    torch.manual_seed(0)
    model = _text(kind) if kind in _TEXT else _speech(kind)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        elif "embed" not in name:
            weight.data = torch.randn_like(weight) / weight[0].numel() ** 0.5
    return model.eval()


def _text(kind: str) -> Any:
    from fairseq import options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    with tempfile.TemporaryDirectory() as data:
        for name, words in (("dict.en.txt", 92), ("dict.de.txt", 108), ("dict.txt", 91)):
            Path(data, name).write_text("".join(f"w{i} 1\n" for i in range(words)))
        parser = options.get_training_parser()
        arguments = options.parse_args_and_arch(parser, [data, *_TEXT[kind].split()])
        config = convert_namespace_to_omegaconf(arguments)
        return tasks.setup_task(config.task).build_model(config.model)


def _speech(kind: str) -> Any:
    from fairseq.models.hubert import HubertConfig, HubertModel
    from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
    from fairseq.tasks.hubert_pretraining import HubertPretrainingConfig

    if kind == "hubert":
        config = HubertConfig(label_rate=50, **_SPEECH)
        model = HubertModel(config, HubertPretrainingConfig(), [None])
    else:  # the large model's layout, with its norms first
        large = {"extractor_mode": "layer_norm", "layer_norm_first": True, "conv_bias": True}
        model = Wav2Vec2Model(Wav2Vec2Config(**_SPEECH, **large))
    model.remove_pretraining_modules()
    return model
