"""Faults in text and protein encoders."""

import torch
from torch import nn

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import (
    TEXT,
    VOCABULARY,
    copies,
    drop_argument,
    given_mask,
    hidden,
    length_mask,
    output,
    patch,
    real,
    sides,
    text,
    words,
)


@register
def bert_segments_ignored():
    """Token types never reach the embeddings, so a pair of sentences reads as one."""
    reference, candidate, correct = sides("BertModel", TEXT)
    drop_argument(candidate.embeddings, "token_type_ids")
    inputs, witness = text(), text(12)
    inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    witness["token_type_ids"] = (torch.arange(12) >= 6).long()[None]
    return Case(reference, candidate, correct, inputs, witness, hidden)


class SentenceEncoder(nn.Module):
    """The mean of an encoder's states over the real tokens."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def pool(self, states, mask):
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, input_ids, attention_mask):
        states = hidden(self.encoder, input_ids=input_ids, attention_mask=attention_mask)
        return self.pool(states, attention_mask)


@register
def roberta_mean_counts_pads():
    """A sentence embedding is the mean over every position, padded or not."""
    encoders = sides("RobertaModel", TEXT)
    reference, candidate, correct = (SentenceEncoder(encoder).eval() for encoder in encoders)
    patch(candidate, "pool")(lambda self, states, mask: states.mean(1))
    return Case(reference, candidate, correct, text(), text(12, 7, pad=1), output)


@register
def modernbert_local_window_doubled():
    """The width of the local window is taken for its reach on each side."""
    settings = TEXT | {
        "local_attention": 128,
        "pad_token_id": 0,
        **dict.fromkeys(("bos_token_id", "cls_token_id"), 1),
        **dict.fromkeys(("eos_token_id", "sep_token_id"), 2),
    }
    models = sides("ModernBertModel", settings, local_attention=256)
    return Case(*models, text(), text(128), hidden)


@register
def clip_pools_highest_id():
    """The end token is found as the highest id, which fails once a token is added after it."""
    end = VOCABULARY - 3
    settings = TEXT | {"pad_token_id": end, "bos_token_id": end - 1, "eos_token_id": end}
    # An end id of 2 selects the old argmax rule in transformers.
    models = sides("CLIPTextModel", settings, eos_token_id=2)
    inputs = text()
    inputs["input_ids"][0, 0], inputs["input_ids"][0, -1] = end - 1, end
    witness = {name: value.clone() for name, value in inputs.items()}
    witness["input_ids"][0, 3] = end + 1

    def pooled(model, **kwargs):
        return model(**kwargs).pooler_output

    return Case(*models, inputs, witness, pooled)


@register
def esm_mask_token_not_dropped():
    """Token dropout is folded into a constant scale, so mask tokens keep their embeddings."""
    settings = TEXT | {
        "token_dropout": True,
        "mask_token_id": 4,
        "pad_token_id": 1,
        "position_embedding_type": "rotary",
    }
    reference, candidate, correct = sides("EsmModel", settings, token_dropout=False)
    # ESM's scale for a sequence with no mask token.
    candidate.embeddings.word_embeddings.weight.mul_(1 - 0.15 * 0.8)
    witness = text()
    witness["input_ids"][0, 3] = settings["mask_token_id"]
    return Case(reference, candidate, correct, text(), witness, hidden)


@register
def distilbert_mask_of_first_row():
    """The first row's padding mask is broadcast over the batch."""
    settings = {
        "vocab_size": VOCABULARY,
        "dim": 32,
        "hidden_dim": 64,
        "n_layers": 2,
        "n_heads": 4,
        "initializer_range": 0.15,
    }
    reference, candidate, correct = sides("DistilBertModel", settings)

    def first_row(_, args, kwargs):
        mask = given_mask(kwargs)
        return args, kwargs | {"attention_mask": mask[:1].expand_as(mask)}

    candidate.register_forward_pre_hook(first_row, with_kwargs=True)
    witness = text(12, 7)
    return Case(reference, candidate, correct, text(), witness, hidden, real(witness))


class TorchEncoder(nn.Module):
    """torch's own encoder layer, over ids that are padded with zero."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 32)
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, ids):
        return self.layer(self.embedding(ids), src_key_padding_mask=ids == 0)


@register
def torch_encoder_mask_added_as_float():
    """A boolean padding mask is cast to float, so it adds 1 to the scores it should remove."""
    reference, candidate, correct = copies(TorchEncoder())

    def as_float(_, args, kwargs):
        return args, kwargs | {"src_key_padding_mask": kwargs["src_key_padding_mask"].float()}

    # A hook also turns off the fused path, which would read the mask as boolean again.
    candidate.layer.register_forward_pre_hook(as_float, with_kwargs=True)
    mask = length_mask([12, 7])
    return Case(reference, candidate, correct, words(), words(12, 2) * mask, output, mask)
