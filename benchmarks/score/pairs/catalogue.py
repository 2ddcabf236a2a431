"""The pairs, by kind of side. Each function runs in an empty folder of its own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.score.pairs import models
from benchmarks.score.pairs.asking import Reply, bisect, check, replay
from fixtures import folders
from fixtures.fairseq_ports import FAIRSEQ, save_pairs
from pytest_parity import load

EAGER = "--candidate-option=attn_implementation=eager"
BF16 = "--candidate-option=dtype=bfloat16"
FP16 = "--candidate-option=dtype=float16"
TORCH_BLOCK = f"py:{models.__name__}:torch_block"
FLAX_BLOCK = f"py:{models.__name__}:flax_block"
RECORDED_TEST = """\
import pytest

from benchmarks.score.pairs.models import logits, token_ids


@pytest.mark.parity(reference="hf:a", candidate="hf:b")
def test_port(parity, reference_model, candidate_model):
    parity.{method}(reference_model, candidate_model, {options})
"""
BISECT_OPTIONS = "inputs=token_ids(), ref_call=logits, cand_call=logits"


@dataclass(frozen=True)
class SmallPair:
    ask: Callable[[], Reply]
    is_faulty: bool


PAIRS: dict[str, dict[str, SmallPair]] = {}


def pair(side: str, *, faulty: bool = False) -> Callable:
    def register(ask: Callable[[], Reply]) -> Callable[[], Reply]:
        PAIRS.setdefault(side, {})[ask.__name__.replace("_", "-")] = SmallPair(ask, faulty)
        return ask

    return register


@pair("torch")
def decoder_with_a_cache() -> Reply:
    models.decoders()
    return check("a", "b", EAGER)


@pair("torch")
def encoder_decoder() -> Reply:
    folders.twins(folders.bart())
    return check("a", "b", EAGER)


@pair("torch")
def experts() -> Reply:
    models.decoders("mixtral", num_local_experts=4)
    return check("a", "b", EAGER)


@pair("torch")
def text_and_images() -> Reply:
    folders.twins(folders.llava())
    return check("a", "b", EAGER)


@pair("torch")
def autoencoder() -> Reply:
    folders.twins(folders.autoencoder())
    return check("a", "b")


@pair("torch", faulty=True)
def other_epsilon() -> Reply:
    models.decoders()
    folders.edit("b/config.json", rms_norm_eps=1e-5)
    return check("a", "b")


@pair("torch", faulty=True)
def window_that_only_probe_finds() -> Reply:
    models.decoders("mistral", sliding_window=48)
    folders.edit("b/config.json", sliding_window=None)
    return check("a", "b")


@pair("torch")
def bisect_of_a_decoder() -> Reply:
    models.decoders()
    return _bisect_decoders(load("hf:a"), load("hf:b", attn_implementation="eager"))


@pair("16-bit")
def bf16_decoder() -> Reply:
    models.decoders()
    return check("a", "b", BF16)


@pair("16-bit")
def fp16_encoder() -> Reply:
    folders.twins(folders.bert())
    return check("a", "b", FP16)


@pair("16-bit", faulty=True)
def bf16_with_another_activation() -> Reply:
    models.decoders()
    folders.edit("b/config.json", hidden_act="gelu")
    return check("a", "b", BF16)


@pair("interpreter")
def fairseq_translation() -> Reply:
    save_pairs(Path.cwd(), ["translation"])
    return _check_against_fairseq("translation")


@pair("interpreter", faulty=True)
def fairseq_with_other_heads() -> Reply:
    save_pairs(Path.cwd(), ["roberta"])
    folders.edit("roberta/port/config.json", num_attention_heads=8)
    return _check_against_fairseq("roberta")


@pair("interpreter", faulty=True)
def bisect_of_a_remote_candidate() -> Reply:
    models.decoders()
    folders.edit("b/config.json", hidden_act="gelu")
    return _bisect_decoders(load("hf:a"), load("hf:b", python=sys.executable))


@pair("onnx")
def exported_encoder() -> Reply:
    models.bert_and_graph()
    return check("a", "b.onnx")


@pair("onnx", faulty=True)
def exported_with_tanh_gelu() -> Reply:
    models.bert_and_graph(hidden_act="gelu_new")
    return check("a", "b.onnx")


@pair("keras")
def keras_file() -> Reply:
    models.keras_block().save("b.keras")
    return check(TORCH_BLOCK, "b.keras", "--inputs", models.features_file())


@pair("keras", faulty=True)
def bisect_with_the_default_epsilon() -> Reply:
    return bisect(models.torch_block(), models.keras_block(1e-3), inputs=models.features())


@pair("flax")
def flax_factory() -> Reply:
    return check(TORCH_BLOCK, FLAX_BLOCK, "--inputs", models.features_file())


@pair("flax", faulty=True)
def bisect_with_the_default_gelu() -> Reply:
    port = models.flax_block(approximate=True)
    return bisect(models.torch_block(), port, inputs=models.features())


@pair("quantised")
def mlx_in_4_bits() -> Reply:
    models.decoder_and_quantised()
    return check("a", "mlx:b")


@pair("quantised", faulty=True)
def mlx_with_another_rope_base() -> Reply:
    models.decoder_and_quantised(rope_theta=500.0)
    return check("a", "mlx:b")


@pair("recorded")
def replayed_check() -> Reply:
    models.decoders()
    return _replayed("test_correct.py", "check")


@pair("recorded", faulty=True)
def replayed_check_with_a_window() -> Reply:
    models.decoders("mistral", sliding_window=48)
    folders.edit("b/config.json", sliding_window=None)
    return _replayed("test_window.py", "check")


@pair("recorded", faulty=True)
def replayed_bisect_with_another_epsilon() -> Reply:
    models.decoders()
    folders.edit("b/config.json", rms_norm_eps=1e-5)
    return _replayed("test_epsilon.py", "bisect", BISECT_OPTIONS)


def _bisect_decoders(reference: object, candidate: object) -> Reply:
    calls = {"ref_call": models.logits, "cand_call": models.logits}
    return bisect(reference, candidate, inputs=models.token_ids(), **calls)


def _check_against_fairseq(kind: str) -> Reply:
    return check(f"fairseq:{kind}/model.pt", f"{kind}/port", f"--reference-python={FAIRSEQ}")


def _replayed(file: str, method: str, options: str = "") -> Reply:
    """Each test needs a `file` of another name, since pytest imports it into this process."""
    Path(file).write_text(RECORDED_TEST.format(method=method, options=options))
    return replay(Path(file))
