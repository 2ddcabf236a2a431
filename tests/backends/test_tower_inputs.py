"""Pictures and sound for a transformers model, made from its config alone."""

import numpy as np
import pytest
import torch

from benchmarks.zoo.architectures import Architecture
from benchmarks.zoo.towers import TowerArchitecture
from benchmarks.zoo.variants import main_output
from pytest_parity import Parity
from pytest_parity.backends.torch.calls.transformers_towers import tower_inputs


def output_on(model, arrays):
    with torch.no_grad():
        return main_output(model, **{name: torch.tensor(a) for name, a in arrays.items()})


@pytest.mark.parametrize(
    ("name", "media"),
    [
        ("llava_next", ["pixel_values"]),  # in tiles
        ("qwen2_vl", ["pixel_values"]),  # in patches
        ("mllama", ["pixel_values"]),  # attended to, with no placeholders
        ("instructblipvideo", ["pixel_values"]),  # a video under a picture's name
        ("qwen2_audio", ["input_features"]),  # only its error tells how many placeholders
        ("gemma4", ["pixel_values", "input_features"]),
    ],
)
def test_the_output_depends_on_what_each_tower_is_given(name, media):
    model = TowerArchitecture(name).build()
    inputs = tower_inputs(model)
    plain = output_on(model, inputs)
    for medium in media:
        assert not torch.allclose(plain, output_on(model, inputs | {medium: -inputs[medium]}))


def test_every_vector_of_a_tower_gets_a_placeholder():
    """BLIP-2 takes fewer without a word."""
    model = TowerArchitecture("blip-2").build()
    is_placeholder = tower_inputs(model)["input_ids"] == model.config.image_token_id
    assert is_placeholder.sum(axis=1).tolist() == [model.config.num_query_tokens] * 2


def test_they_are_seeded_and_leave_no_trace():
    model = TowerArchitecture("qwen2_vl").build()
    state = torch.get_rng_state()
    first, second = tower_inputs(model), tower_inputs(model)
    np.testing.assert_equal(first, second)
    assert model.model.rope_deltas is None and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["llama", "vit", "whisper"])
def test_a_model_of_one_medium_gets_none(name):
    assert tower_inputs(Architecture(name).build()) is None


def test_the_picture_is_wider_than_a_window_of_the_tower():
    architecture = TowerArchitecture("qwen2_5_vl")
    reference = architecture.build()
    architecture.config.vision_config.window_size *= 2
    checks = Parity().check(reference, architecture.build(), budget=0)
    assert "different" in [check.verdict for check in checks]
