"""Two recognisers of speech: one that generates, and one with a CTC head."""

from __future__ import annotations

import json
import string
from pathlib import Path

import torch
import transformers

from benchmarks.fields.models import vocabularies
from benchmarks.fields.models.common import SIZES, favour_ends, jittered, save, special_ids

# Whisper's code finds these by their order.
WHISPER_CONTROLS = [
    "<|startoftranscript|>",
    "<|en|>",
    "<|zh|>",
    "<|de|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|startoflm|>",
    "<|startofprev|>",
    "<|nospeech|>",
    "<|notimestamps|>",
]
# The window is one second long, and not thirty.
WHISPER_FRAMES = 50


def whisper_tokenizer():
    tokenizer = transformers.WhisperTokenizer(
        **vocabularies.byte_bpe(), pad_token="<|endoftext|>", model_max_length=32
    )
    tokenizer.add_special_tokens({"extra_special_tokens": WHISPER_CONTROLS})
    tokenizer.add_tokens([f"<|{frame * 0.02:.2f}|>" for frame in range(WHISPER_FRAMES + 1)])
    tokenizer.set_prefix_tokens()
    return tokenizer


def whisper_generation(tokenizer):
    id_of = tokenizer.convert_tokens_to_ids
    return transformers.GenerationConfig(
        **special_ids(tokenizer),
        decoder_start_token_id=id_of("<|startoftranscript|>"),
        no_timestamps_token_id=id_of("<|notimestamps|>"),
        prev_sot_token_id=id_of("<|startofprev|>"),
        is_multilingual=True,
        lang_to_id={token: id_of(token) for token in ("<|en|>", "<|zh|>", "<|de|>")},
        task_to_id={task: id_of(f"<|{task}|>") for task in ("transcribe", "translate")},
        begin_suppress_tokens=id_of(["Ġ", "<|endoftext|>"]),
        suppress_tokens=id_of(["#", "*", *WHISPER_CONTROLS[:-1]]),
        alignment_heads=[[0, 1], [1, 2]],
        max_initial_timestamp_index=10,
        return_timestamps=False,
        max_length=8,
    )


def whisper(folder: Path) -> None:
    tokenizer = whisper_tokenizer()
    generation = whisper_generation(tokenizer)
    config = transformers.WhisperConfig(
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        decoder_start_token_id=generation.decoder_start_token_id,
        begin_suppress_tokens=None,
        num_mel_bins=16,
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        max_source_positions=WHISPER_FRAMES,
        max_target_positions=32,
    )
    model = jittered(transformers.WhisperForConditionalGeneration(config))
    model.generation_config = generation
    features = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    hisses = [0.2 * torch.randn(1000 * length).numpy() for length in range(1, 17)]
    heard = features(hisses, sampling_rate=features.sampling_rate, return_tensors="pt")
    favour_ends(model, [tokenizer.eos_token_id], heard)
    save(folder, model, transformers.WhisperProcessor(features, tokenizer))


def wav2vec2(folder: Path) -> None:
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    # This tokenizer takes its vocabulary only from a file.
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps(vocabularies.numbered(letters)))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(vocabulary))
    config = transformers.Wav2Vec2Config(
        **SIZES,
        vocab_size=len(letters),
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        conv_bias=True,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
    )
    features = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    processor = transformers.Wav2Vec2Processor(features, tokenizer)
    save(folder, jittered(transformers.Wav2Vec2ForCTC(config)), processor)
