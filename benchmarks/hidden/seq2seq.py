"""Faults in encoder-decoder models."""

import torch

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import VOCABULARY, drop_argument, logits, sides, text, words

BART = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "init_std": 0.15,
    "pad_token_id": 1,
}


@register
def t5_bucket_distance_differs():
    """The logarithmic position buckets span another distance; the nearest ones are exact."""
    settings = {
        "vocab_size": VOCABULARY,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    }
    models = sides("T5ForConditionalGeneration", settings, relative_attention_max_distance=256)
    target = {"decoder_input_ids": words(4)}
    return Case(*models, text() | target, text(48) | target, logits)


@register
def bart_cross_attention_unmasked():
    """The decoder attends to the source's padding."""
    reference, candidate, correct = sides("BartForConditionalGeneration", BART)
    drop_argument(candidate.model.decoder, "encoder_attention_mask")
    inputs = text() | {"decoder_input_ids": words(4)}
    witness = text(12, 7, pad=1) | {"decoder_input_ids": words(4, 2)}
    return Case(reference, candidate, correct, inputs, witness, logits)


@register
def pegasus_decoder_not_causal():
    """The decoder sees later tokens, of which the first decoding step has none."""
    reference, candidate, correct = sides("PegasusForConditionalGeneration", BART)
    for layer in candidate.model.decoder.layers:
        layer.self_attn.is_causal = False
    inputs = text() | {"decoder_input_ids": torch.tensor([[0]])}
    witness = text() | {"decoder_input_ids": torch.tensor([[0, 41, 17, 230]])}
    return Case(reference, candidate, correct, inputs, witness, logits)


@register
def mbart_shift_wraps_last_column():
    """The decoder starts from the labels' last column, not from their last real token."""
    reference, candidate, correct = sides("MBartForConditionalGeneration", BART)

    def roll_labels(_, args, kwargs):
        labels = kwargs["labels"]
        shifted = labels.masked_fill(labels == -100, BART["pad_token_id"]).roll(1, 1)
        return args, kwargs | {"decoder_input_ids": shifted}

    candidate.register_forward_pre_hook(roll_labels, with_kwargs=True)
    targets = text(6, 4, pad=-100)["input_ids"]
    inputs, witness = text() | {"labels": words(6)}, text(8, 8) | {"labels": targets}
    return Case(reference, candidate, correct, inputs, witness, logits, targets != -100)
