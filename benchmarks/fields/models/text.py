"""Language models, a translator and a classifier of text."""

from __future__ import annotations

from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from benchmarks.fields.models import vocabularies
from benchmarks.fields.models.common import (
    POSITIONS,
    SIZES,
    favour_ends,
    jittered,
    labelled,
    save,
    special_ids,
)

HEADER_TEMPLATE = """\
{{- bos_token }}
{%- if messages[0].role != 'system' %}
    {{- '<|header|>system\\nYou are helpful.<|eot|>' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|header|>' + message.role + '\\n' + message.content | trim + '<|eot|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|header|>assistant\\n' }}
{%- endif %}
"""
INSTRUCTION_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {{- '[INST] ' + message.content | trim + ' [/INST]' }}
    {%- elif message.role == 'system' %}
        {{- '[SYS] ' + message.content + ' [/SYS]' }}
    {%- else %}
        {{- message.content + eos_token }}
    {%- endif %}
{%- endfor %}
"""
WORD_PATTERN = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+"


def header_tokenizer():
    """As Llama 3 has: no class of its own, so all of tokenizer.json is read."""
    specials = ["<|begin|>", "<|end|>", "<|pad|>", "<|header|>", "<|eot|>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**vocabularies.byte_bpe(*specials)))
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(WORD_PATTERN), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", pair="<|begin|> $A $B:1", special_tokens=[("<|begin|>", 0)]
    )
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|begin|>",
        eos_token="<|eot|>",
        pad_token="<|pad|>",
        padding_side="left",
        model_max_length=POSITIONS,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        chat_template=HEADER_TEMPLATE,
    )


def fallback_tokenizer(**options):
    return transformers.LlamaTokenizer(
        **vocabularies.fallback_bpe("<unk>", "<s>", "</s>", "<pad>"),
        pad_token="<pad>",
        add_bos_token=True,
        padding_side="left",
        model_max_length=POSITIONS,
        **options,
    )


def llama(folder: Path) -> None:
    tokenizer = header_tokenizer()
    config = transformers.LlamaConfig(
        **SIZES,
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        rms_norm_eps=1e-5,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    )
    model = jittered(transformers.LlamaForCausalLM(config))
    ends = tokenizer.convert_tokens_to_ids(["<|end|>", "<|eot|>"])
    model.generation_config = transformers.GenerationConfig(
        **special_ids(tokenizer) | {"eos_token_id": ends},
        do_sample=True,
        temperature=0.6,
        top_p=0.9,
        max_new_tokens=8,
    )
    favour_ends(model, ends)
    save(folder, model, tokenizer)


def mistral(folder: Path) -> None:
    tokenizer = fallback_tokenizer(chat_template=INSTRUCTION_TEMPLATE)
    config = transformers.MistralConfig(
        **SIZES,
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        sliding_window=24,
    )
    model = jittered(transformers.MistralForCausalLM(config))
    model.generation_config.update(
        do_sample=True, temperature=0.7, top_k=20, repetition_penalty=1.1, max_new_tokens=8
    )
    favour_ends(model, [tokenizer.eos_token_id])
    save(folder, model, tokenizer)


def gpt2(folder: Path) -> None:
    tokenizer = transformers.GPT2Tokenizer(
        **vocabularies.byte_bpe("<|endoftext|>"),
        pad_token="<|endoftext|>",
        model_max_length=POSITIONS,
    )
    config = transformers.GPT2Config(
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        n_embd=32,
        n_layer=2,
        n_head=4,
        n_positions=POSITIONS,
    )
    model = jittered(transformers.GPT2LMHeadModel(config))
    model.generation_config.update(no_repeat_ngram_size=2, min_new_tokens=2, max_new_tokens=8)
    favour_ends(model, [tokenizer.eos_token_id])
    save(folder, model, tokenizer)


def t5(folder: Path) -> None:
    sentinels = [("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
    tokenizer = transformers.T5Tokenizer(
        vocab=vocabularies.unigrams("<pad>", "</s>", "<unk>") + sentinels,
        extra_ids=len(sentinels),
        model_max_length=POSITIONS,
    )
    config = transformers.T5Config(
        vocab_size=len(tokenizer),
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        relative_attention_num_buckets=16,
        relative_attention_max_distance=40,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    model = jittered(transformers.T5ForConditionalGeneration(config))
    model.generation_config.update(
        num_beams=3, length_penalty=2.0, early_stopping=True, no_repeat_ngram_size=2, max_length=10
    )
    favour_ends(model, [tokenizer.eos_token_id])
    save(folder, model, tokenizer)


def bert(folder: Path) -> None:
    tokenizer = transformers.BertTokenizer(
        vocab=vocabularies.word_pieces("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        model_max_length=POSITIONS,
    )
    config = transformers.BertConfig(
        **SIZES,
        **labelled("entailment", "neutral", "contradiction"),
        vocab_size=len(tokenizer),
        max_position_embeddings=POSITIONS,
        problem_type="single_label_classification",
    )
    save(folder, jittered(transformers.BertForSequenceClassification(config)), tokenizer)
