"""A classifier of pictures, and a model of text and pictures."""

from __future__ import annotations

from pathlib import Path

import transformers

from benchmarks.fields.models.common import (
    SIZES,
    favour_ends,
    jittered,
    labelled,
    save,
    special_ids,
)
from benchmarks.fields.models.text import fallback_tokenizer

PICTURE_TEMPLATE = """\
{%- for message in messages %}
    {{- message.role | upper + ': ' }}
    {%- for part in message.content %}
        {%- if part.type == 'image' %}
            {{- '<image>\\n' }}
        {%- else %}
            {{- part.text + ' ' }}
        {%- endif %}
    {%- endfor %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'ASSISTANT:' }}
{%- endif %}
"""


def vit(folder: Path) -> None:
    config = transformers.ViTConfig(
        **SIZES, **labelled("cat", "dog", "bird"), image_size=32, patch_size=8
    )
    processor = transformers.ViTImageProcessorPil(
        size={"height": 32, "width": 32},
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    save(folder, jittered(transformers.ViTForImageClassification(config)), processor)


def llava(folder: Path) -> None:
    tokenizer = fallback_tokenizer(extra_special_tokens={"image_token": "<image>"})
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8),
        text_config=transformers.LlamaConfig(
            **SIZES,
            **special_ids(tokenizer),
            vocab_size=len(tokenizer),
            max_position_embeddings=128,
        ),
        image_token_index=tokenizer.image_token_id,
        image_seq_length=4,
    )
    model = jittered(transformers.LlavaForConditionalGeneration(config))
    model.generation_config.update(do_sample=True, temperature=0.4, top_p=0.8, max_new_tokens=6)
    favour_ends(model, [tokenizer.eos_token_id])
    pictures = transformers.CLIPImageProcessorPil(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    processor = transformers.LlavaProcessor(
        pictures,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=PICTURE_TEMPLATE,
    )
    save(folder, model, processor)
