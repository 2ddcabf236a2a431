"""What no rule by name gets right, in the configs of the models with towers."""

from __future__ import annotations

from typing import Any

_PLACEHOLDERS = {"image_token_id": 1001, "video_token_id": 1002}
_GEMMA4 = {"vision_config": {}, "audio_config": {}}
_TWO_KINDS = {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
_CODES = range(64)


def _in_letters(code: int) -> str:
    return "".join("ABCDEFGHIJ"[int(digit)] for digit in str(code))


# Fields and parts with no default, which a released checkpoint's config has. They are shrunk too.
MISSING: dict[str, dict[str, Any]] = {
    "blip-2": {"image_token_index": 1001},
    "chameleon": {
        "vocabulary_map": {"<image>": 127} | {f"IMGIMG{_in_letters(n)}Z": 4 + n for n in _CODES}
    },
    "cohere_compass": {
        "text_config": {
            "rope_parameters": {
                "full_attention": {
                    "rope_type": "default",
                    "rope_theta": 1e4,
                    "mrope_section": [2, 2, 4],
                }
            }
        }
    },
    "deepseek_ocr2": {"text_config": _TWO_KINDS | {"num_experts_per_tok": 2}},
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 48}
    },
    "dots3_note": {
        "text_config": {
            "num_hidden_layers": 3,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_q_lora_rank": 16,
            "swa_kv_lora_rank": 16,
            "swa_head_dim": 16,
            "swa_qk_nope_head_dim": 8,
            "swa_v_head_dim": 16,
            "head_dim": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
        }
    },
    "embedding_gemma2": _GEMMA4,
    "emu3": {
        "vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}
        | {f"<|visual token {n:06}|>": 4 + n for n in _CODES}
    },
    "gemma4": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "instructblip": {"image_token_index": 1001},
    "instructblipvideo": {"video_token_index": 1001},
    "minicpm_ocr": _PLACEHOLDERS,
    "minicpmv4_6": _PLACEHOLDERS,
    "minicpmv4_7": _PLACEHOLDERS,
    "nemotron_h_omni": _PLACEHOLDERS
    | {
        "audio_config": {"projection_hidden_size": 64, "projection_bias": False},
        "audio_token_id": 1003,
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": 1001},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 1001},
    "qwen4_exp": {
        "text_config": {
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 256,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        }
    },
    "step3p7": {"text_config": {"sliding_window": 6}},
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
    "vision-encoder-decoder": {
        "encoder": {"model_type": "vit"},
        "decoder": {"model_type": "trocr"},
    },
    "voxtral": {"audio_token_id": 1001},
}

_SMALL_PATCHES = {"vision_config.image_size": [32, 32], "vision_config.patch_size": [8, 8]}
# With a smaller picture, the last group norm has two values to a group, and gives only a sign.
_DINO = {
    "backbone_config.embed_dim": 12,
    "backbone_config.window_size": 2,
    "backbone_config.image_size": 128,
}
_MOLMO = {"vision_config.image_size": [32, 32], "adapter_config.vision_feature_layer": [1, 0]}
_FOUR_FRAMES = {"audio_config.intermediate_size": 4 * 64}
_GRANITE_SPEECH = {"encoder_config.hidden_dim": 64, "encoder_config.context_size": 16}
_SAM = {"vision_config.sam_config.image_size": 64}
# Sizes that must multiply out, and indices of layers. They are set after the shrinking.
OVERRIDES: dict[str, dict[str, Any]] = {
    "align": {  # after more than two stages of seeded weights, nothing is left of the picture
        "vision_config.width_coefficient": 1.0,
        "vision_config.depth_coefficient": 1.0,
        "vision_config.in_channels": [32, 16],
        "vision_config.out_channels": [16, 64],
        "vision_config.num_block_repeats": [1, 1],
        "vision_config.hidden_dim": 64,
    },
    "apertus1p5": {
        "text_config.vocab_size": 256,
        "image_token_offset": 128,
        "audio_token_offset": 192,
        "vision_config.spatial_scale_factor": 4,
        "audio_config.decoder_num_layers": 1,
        "audio_config.num_filters": 4,
    },
    "aria": {
        "projector_patch_to_query_dict": {16: 4},
        "max_value_projector_patch_to_query_dict": 4,
    },
    "clap": {
        "audio_config.patch_embeds_hidden_size": 8,
        "audio_config.num_attention_heads": [1, 2, 2, 4],
        "audio_config.num_mel_bins": 32,
        "audio_config.spec_size": 128,
        "audio_config.window_size": 2,
    },
    "deepseek_ocr2": {"vision_config.sam_config.image_size": 384},
    "diffusion_gemma": {"canvas_length": 8},
    "dots3_note": {"audio_config.conv_output_size": 256},
    "emu3": {"vq_config.hidden_size": 32},
    "florence2": {
        "vision_config.embed_dim": [16, 16, 32, 64],
        "vision_config.num_heads": [2, 2, 2, 4],
        "vision_config.num_groups": [2, 2, 2, 4],
        "vision_config.window_size": 4,
    },
    "fun_asr_nano": {"adaptor_config.intermediate_size": 16},
    "glmasr": _FOUR_FRAMES,
    "glm_image": {"text_config.vision_vocab_size": 128, "vq_config.latent_channels": 64},
    "granite4_vision": {"spatial_target_layers": [1]},
    "granite_speech": _GRANITE_SPEECH,
    "granite_speech_plus": _GRANITE_SPEECH,
    "grounding-dino": _DINO,
    "internvl": _SMALL_PATCHES,
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "input_size": 32},
    "llama4": {"vision_config.intermediate_size": 4 * 64, "vision_config.vision_output_dim": 64},
    "minimax_m3_vl": {"merged_hidden_size": 4 * 64},
    "mllama": {
        "vision_config.intermediate_layers_indices": [0],
        "vision_config.vision_output_dim": 2 * 64,
        "text_config.cross_attention_layers": [1],
    },
    "mm-grounding-dino": _DINO,
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_glimmer": {"out_hidden_size": 4 * 64},
    "muse_spark": {"out_hidden_size": 4 * 64, "audio_config.num_hidden_layers": 4},
    "nemotron_h_omni": {"vision_config.patch_dim": 192, "vision_config.video_patch_dim": 384},
    "pe_audio": {"audio_config.dac_config.encoder_hidden_size": 4},
    "phi4_multimodal": {"audio_config.nemo_conv_channels": 64},
    "qianfan_ocr": _SMALL_PATCHES,
    "unlimited_ocr": _SAM,
    "vibevoice": {"audio_config.vae_std": 0.0},
    "vibevoice_asr": {"acoustic_tokenizer_encoder_config.vae_std": 0.0},
    "videoprism": {"vision_config.num_frames": 2, "vision_config.tubelet_size": [1, 8, 8]},
    "vipllava": {"vision_feature_layer": [-2, -1]},
    "voxtral": _FOUR_FRAMES,
}
