"""Five models that are set aside. To keep their score honest, do not develop against this file."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import diffusers
import transformers

from benchmarks.fields.models import vocabularies
from benchmarks.fields.models.common import (
    POSITIONS,
    SIZES,
    Model,
    favour_ends,
    jittered,
    labelled,
    save,
    special_ids,
)
from benchmarks.fields.oracle.audio import AS_TENSORS, use_feature_extractor
from benchmarks.fields.oracle.diffusion import use_scheduler
from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import noise, picture, sound, sounds
from benchmarks.fields.oracle.tasks import use_labels, use_named_class
from benchmarks.fields.oracle.text import use_language_model, use_translator
from benchmarks.fields.oracle.vision import use_vision_language_model

CHATML_TEMPLATE = """\
{%- if messages[0].role != 'system' %}
    {{- '<|im_start|>system\\nYou are helpful.<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
{%- endif %}
"""
TURN_TEMPLATE = """\
{{- bos_token }}
{%- for message in messages %}
    {{- '<start_of_turn>' + message.role + '\\n' }}
    {%- for part in message.content %}
        {%- if part.type == 'image' %}
            {{- '<start_of_image>' }}
        {%- else %}
            {{- part.text | trim }}
        {%- endif %}
    {%- endfor %}
    {{- '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<start_of_turn>model\\n' }}
{%- endif %}
"""
LAYER_TYPES = [["sliding_attention"] * 2, ["full_attention"] * 2]


def qwen2_moe(folder: Path) -> None:
    tokenizer = transformers.Qwen2Tokenizer(
        **vocabularies.byte_bpe("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>"],
        model_max_length=POSITIONS,
        chat_template=CHATML_TEMPLATE,
    )
    config = transformers.Qwen2MoeConfig(
        **SIZES,
        **special_ids(tokenizer),
        vocab_size=len(tokenizer),
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        num_experts=6,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=24,
        use_sliding_window=True,
        sliding_window=24,
        max_window_layers=2,
    )
    model = jittered(transformers.Qwen2MoeForCausalLM(config))
    ends = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.pad_token_id,
        eos_token_id=ends,
        pad_token_id=tokenizer.pad_token_id,
        do_sample=True,
        temperature=0.7,
        top_k=20,
        top_p=0.8,
        repetition_penalty=1.05,
        max_new_tokens=8,
    )
    favour_ends(model, ends)
    save(folder, model, tokenizer)


def bart(folder: Path) -> None:
    tokenizer = transformers.RobertaTokenizer(
        **vocabularies.byte_bpe("<s>", "<pad>", "</s>", "<unk>", "<mask>"),
        model_max_length=POSITIONS,
    )
    config = transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        max_position_embeddings=POSITIONS,
    )
    model = jittered(transformers.BartForConditionalGeneration(config))
    model.generation_config.update(
        num_beams=4,
        length_penalty=2.0,
        no_repeat_ngram_size=2,
        min_length=4,
        max_length=12,
        forced_bos_token_id=tokenizer.bos_token_id,
    )
    favour_ends(model, [tokenizer.eos_token_id])
    model.generation_config.forced_eos_token_id = tokenizer.eos_token_id
    save(folder, model, tokenizer)


def wavlm(folder: Path) -> None:
    config = transformers.WavLMConfig(
        **SIZES,
        **labelled("speech", "music", "silence"),
        conv_dim=(16, 16, 16),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        num_buckets=16,
        max_bucket_distance=40,
        classifier_proj_size=16,
        use_weighted_layer_sum=True,
    )
    features = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    save(folder, jittered(transformers.WavLMForSequenceClassification(config)), features)


def use_audio_classifier(folder: Path) -> Results:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    model = transformers.AutoModelForAudioClassification.from_pretrained(folder)
    yield from use_feature_extractor(extractor)
    batch = extractor(sounds(), padding=True, **AS_TENSORS)
    yield "forward, padded", model(**batch, output_hidden_states=True)
    for seconds in (0.05, 4):
        yield f"forward, {seconds} s", model(**extractor(sound(seconds), **AS_TENSORS))
    yield from use_named_class(folder, model, batch)
    yield from use_labels(model, batch)
    yield "pipeline", transformers.pipeline("audio-classification", str(folder))(sounds())


def gemma3(folder: Path) -> None:
    tokenizer = transformers.GemmaTokenizer(
        **vocabularies.fallback_bpe("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"),
        extra_special_tokens={
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        add_bos_token=True,
        model_max_length=POSITIONS,
    )
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    config = transformers.Gemma3Config(
        text_config=transformers.Gemma3TextConfig(
            **SIZES,
            vocab_size=len(tokenizer),
            head_dim=8,
            num_key_value_heads=2,
            query_pre_attn_scalar=8,
            max_position_embeddings=128,
            sliding_window=24,
            layer_types=["sliding_attention", "full_attention"],
        ),
        vision_config=transformers.SiglipVisionConfig(
            **SIZES, image_size=32, patch_size=8, vision_use_head=False
        ),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    model = jittered(transformers.Gemma3ForConditionalGeneration(config))
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<end_of_turn>"])
    model.generation_config = transformers.GenerationConfig(
        **special_ids(tokenizer) | {"eos_token_id": ends},
        do_sample=True,
        top_k=64,
        top_p=0.95,
        max_new_tokens=8,
    )
    favour_ends(model, ends)
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(
        pictures, tokenizer, chat_template=TURN_TEMPLATE, image_seq_length=4
    )
    save(folder, model, processor)


def use_gemma3(folder: Path) -> Results:
    yield from use_vision_language_model(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    wide = picture(600, 260)
    yield "pan and scan", processor(wide, f"{processor.boi_token} Here", do_pan_and_scan=True)


def ddpm(folder: Path) -> None:
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=4,
        norm_num_groups=4,
    )
    scheduler = diffusers.DDPMScheduler(variance_type="fixed_large")
    save(folder, diffusers.DDPMPipeline(jittered(unet), scheduler))


def use_ddpm(folder: Path) -> Results:
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    yield "pipeline", pipeline(batch_size=2, num_inference_steps=4, output_type="np")
    for timestep in (0, 999):
        yield f"denoising at {timestep}", pipeline.unet(noise(2, 3, 12, 20), timestep)
    scheduler = type(pipeline.scheduler).from_pretrained(folder, subfolder="scheduler")
    yield from use_scheduler(scheduler)


MODELS = [
    Model(
        "qwen2-moe",
        qwen2_moe,
        use_language_model,
        choices={"layer_types": LAYER_TYPES, "mlp_only_layers": [[1]]},
        neighbours={"qwen2_moe": "qwen3_moe"},
    ),
    Model("bart", bart, partial(use_translator, longest=POSITIONS), neighbours={"bart": "mbart"}),
    Model("wavlm", wavlm, use_audio_classifier, neighbours={"wavlm": "wav2vec2"}),
    Model(
        "gemma3",
        gemma3,
        use_gemma3,
        choices={"layer_types": LAYER_TYPES, "*_softcapping": [5.0]},
        neighbours={
            "gemma3": "paligemma",
            "gemma3_text": "gemma2",
            "siglip_vision_model": "siglip2_vision_model",
            "Gemma3ImageProcessor": "SiglipImageProcessor",
            "Gemma3Processor": "PaliGemmaProcessor",
        },
    ),
    Model(
        "ddpm",
        ddpm,
        use_ddpm,
        choices={"attn_norm_num_groups": [2], "mid_block_type": [None]},
        neighbours={
            "DDPMPipeline": "DDIMPipeline",
            "DDPMScheduler": "DDIMScheduler",
            "UNet2DModel": "UNet2DConditionModel",
            "DownBlock2D": "AttnDownBlock2D",
            "AttnDownBlock2D": "DownBlock2D",
            "UpBlock2D": "AttnUpBlock2D",
            "AttnUpBlock2D": "UpBlock2D",
            "fixed_large": "fixed_small",
            "conv": "resnet",
        },
    ),
]
