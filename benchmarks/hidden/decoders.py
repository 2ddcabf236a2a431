"""Faults in text decoders."""

import torch

from benchmarks.hidden.case import Case, register
from benchmarks.hidden.common import (
    DECODER,
    SHORT,
    SPECIAL,
    VOCABULARY,
    drop_argument,
    given_mask,
    logits,
    real,
    sides,
    text,
    words,
)


@register
def mistral_window_dropped():
    """The port attends to the whole prefix instead of a sliding window."""
    models = sides("MistralForCausalLM", DECODER | {"sliding_window": 128}, sliding_window=None)
    return Case(*models, text(), text(192), logits)


@register
def gemma2_window_one_too_wide():
    """The window of the local layers does not count the current token."""
    settings = DECODER | {"head_dim": 8, "sliding_window": 32, "attn_logit_softcapping": None}
    return Case(
        *sides("Gemma2ForCausalLM", settings, sliding_window=33), words(), words(48), logits
    )


@register
def phi3_long_factors_unused():
    """LongRoPE keeps its short factors beyond the original context length."""
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "short_factor": [1.0, 1.1, 1.2, 1.3],
        "long_factor": [1.0, 2.0, 3.0, 4.0],
    }
    settings = DECODER | {"original_max_position_embeddings": 512, "rope_parameters": rope}
    fault = rope | {"long_factor": rope["short_factor"]}
    models = sides("Phi3ForCausalLM", settings, rope_parameters=fault)
    return Case(*models, text(), text(520), logits)


@register
def llama_positions_in_bfloat16():
    """Positions pass through bfloat16, which holds whole numbers exactly only up to 256."""
    reference, candidate, correct = sides("LlamaForCausalLM", DECODER)

    def round_positions(_, args, kwargs):
        return args, kwargs | {"position_ids": kwargs["position_ids"].bfloat16().long()}

    candidate.model.rotary_emb.register_forward_pre_hook(round_positions, with_kwargs=True)
    return Case(reference, candidate, correct, text(), text(320), logits)


@register
def llama_padding_mask_dropped():
    """Attention is causal only, which is enough until the padding is on the left."""
    reference, candidate, correct = sides("LlamaForCausalLM", DECODER)
    drop_argument(candidate.model, "attention_mask")
    witness = text(12, 7, left=True)
    return Case(reference, candidate, correct, text(), witness, logits, real(witness))


@register
def opt_positions_count_pads():
    """Learned positions count from the start of the row, not from its first real token."""
    settings = SPECIAL | {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "ffn_dim": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "init_std": 0.15,
    }
    reference, candidate, correct = sides("OPTForCausalLM", settings)

    def count_columns(_, args, kwargs):
        ids = kwargs["input_ids"]
        return args, kwargs | {"position_ids": torch.arange(ids.shape[1]).expand_as(ids)}

    candidate.model.decoder.register_forward_pre_hook(count_columns, with_kwargs=True)
    witness = text(12, 7, left=True)
    return Case(reference, candidate, correct, text(), witness, logits, real(witness))


@register
def qwen2_packed_documents_leak():
    """Documents packed into one row attend to each other where the positions restart."""
    reference, candidate, correct = sides("Qwen2ForCausalLM", DECODER)

    def one_document(_, args, kwargs):
        # Given a mask, transformers stops looking for boundaries in the positions.
        return args, kwargs | {"attention_mask": given_mask(kwargs)}

    candidate.model.register_forward_pre_hook(one_document, with_kwargs=True)
    inputs = {"input_ids": words(), "position_ids": torch.arange(SHORT)[None]}
    witness = {"input_ids": words(12), "position_ids": torch.arange(6).repeat(1, 2)}
    return Case(reference, candidate, correct, inputs, witness, logits)


@register
def qwen3_added_tokens_not_copied():
    """The embedding rows of the chat tokens, which follow the base vocabulary, stay random."""
    reference, candidate, correct = sides("Qwen3ForCausalLM", DECODER | {"head_dim": 8})
    candidate.model.embed_tokens.weight[-3:].normal_(std=0.15)
    witness = text()
    witness["input_ids"][0, 0] = VOCABULARY - 2
    return Case(reference, candidate, correct, text(), witness, logits)


@register
def gpt2_end_of_text_masked():
    """The mask is rebuilt from the pad id, which is also the id that ends each turn."""
    end = VOCABULARY - 1
    settings = {
        "vocab_size": VOCABULARY,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "initializer_range": 0.15,
        **dict.fromkeys(SPECIAL, end),
    }
    reference, candidate, correct = sides("GPT2LMHeadModel", settings)

    def mask_from_ids(_, args, kwargs):
        mask = given_mask(kwargs) * (kwargs["input_ids"] != end)
        return args, kwargs | {"attention_mask": mask}

    candidate.register_forward_pre_hook(mask_from_ids, with_kwargs=True)
    witness = text(12)
    witness["input_ids"][0, 5] = end
    return Case(reference, candidate, correct, text(), witness, logits)
