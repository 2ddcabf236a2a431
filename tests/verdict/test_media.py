"""Models that take pictures or speech beside their text are given them, through their processor."""

import copy
import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf

from fixtures import media
from fixtures.folders import SIZES, decoder, edit, saved, trained, twins
from pytest_parity import Parity, load
from pytest_parity.inputs import prompts
from tests.verdict.test_recorded_check import Gate, outcome

EAGER = "--candidate-option=attn_implementation=eager"
PROCESSOR = "b/processor_config.json"


def edit_section(file, section, **fields):
    stated = json.loads(Path(file).read_text())
    edit(file, **{section: stated[section] | fields})


def loaded(build, tmp_path):
    folder = saved(tmp_path / "model", *build())
    return load(f"hf:{folder}"), load(f"hf:{folder}", attn_implementation="eager")


def names(checks):
    return [check.name for check in checks]


def differing(checks):
    return [check for check in checks if check.differs]


class TestAnotherKernel:
    @pytest.mark.parametrize(
        ("build", "tried"),
        [
            (media.llava_with_processor, ["picture", "pictures"]),
            (lambda: media.llava_with_processor(template=None), ["picture", "pictures"]),
            (media.tiling_llava, ["picture", "pictures", "tiles"]),
            (media.qwen_audio, ["speech", "sounds"]),
            (media.audio_flamingo, ["speech", "sounds"]),
            (media.clip, ["picture", "pictures"]),
            (lambda: media.tiling_llava()[:1], ["picture"]),
        ],
        ids=[
            "template",
            "placeholders",
            "tiles",
            "speech",
            "time last",
            "two towers",
            "no processor",
        ],
    )
    def test_is_the_same_with_every_parameter_judged(self, tmp_path, build, tried):
        checks = Parity().check(*loaded(build, tmp_path), budget=4)
        assert outcome(checks) == ("same", [], [])
        assert names(checks)[1 : 1 + len(tried)] == tried
        assert checks[0].coverage.parameters == checks[0].coverage.total_parameters

    def test_in_a_worker(self, check):
        twins(*media.llava_with_processor())
        result = check("a", "b", EAGER, f"--reference-python={sys.executable}", "--budget=4")
        assert result.code == 0 and "through the reference's processor" in result.said, result.said


class TestAFaultOnThePathOfThePicture:
    @pytest.mark.parametrize(
        ("section", "change", "place"),
        [
            ("vision_config", {"hidden_act": "gelu"}, "vision_tower.encoder.layers.0.mlp"),
            ("vision_config", {"layer_norm_eps": 1e-3}, "vision_tower.pre_layrnorm"),
            (None, {"projector_hidden_act": "relu"}, "multi_modal_projector.act"),
            (None, {"vision_feature_layer": -2}, ""),
        ],
        ids=["activation", "epsilon", "projector", "layer"],
    )
    def test_is_placed_and_its_setting_named(self, check, section, change, place):
        twins(*media.llava_with_processor())
        if section:
            edit_section("b/config.json", section, **change)
        else:
            edit("b/config.json", **change)
        result = check("a", "b", "-v")
        assert result.code == 1 and result.out.startswith("DIFFERENT: on a picture"), result.said
        assert result.place.startswith(f"model.{place}".rstrip(".")), result.said
        assert f"set {next(iter(change))}=" in result.said, result.said

    def test_in_a_weight_of_the_tower_of_speech(self, tmp_path):
        reference, port = loaded(media.qwen_audio, tmp_path)
        name = next(name for name, _ in port.named_modules() if name.endswith("layers.0.fc1"))
        port.get_submodule(name).weight.data *= 1.05
        first = differing(Parity().check(reference, port, budget=0))[0]
        assert first.name == "speech" and first.findings[0].candidate == name

    @staticmethod
    def _faulty(port, is_faulty):
        """The projector's result is off, but only for some inputs."""
        projector = port.model.multi_modal_projector
        sound = projector.forward

        def forward(features):
            return sound(features) + (0.1 if is_faulty(features) else 0)

        projector.forward = forward
        return port

    @pytest.mark.parametrize(
        ("build", "is_faulty", "occasion"),
        [
            (media.llava_with_processor, lambda features: len(features) > 1, "pictures"),
            (media.tiling_llava, lambda features: len(features) == 4, "tiles"),
        ],
    )
    def test_that_one_picture_does_not_show(self, tmp_path, build, is_faulty, occasion):
        reference, port = loaded(build, tmp_path)
        checks = Parity().check(reference, self._faulty(port, is_faulty), budget=4)
        (failed,) = differing(checks)
        assert failed.name == occasion
        assert failed.findings[0].candidate == "model.multi_modal_projector"

    def test_a_scale_that_is_folded_into_the_tower_is_none(self, tmp_path):
        reference, port = loaded(media.llava_with_processor, tmp_path)
        attention = port.model.vision_tower.encoder.layers[0].self_attn
        for weight in attention.q_proj.parameters():
            weight.data *= 2
        attention.scale /= 2
        assert all(Parity().check(reference, port, budget=0))


def test_large_pictures_are_made_smaller_for_the_models(tmp_path, monkeypatch):
    """A processor that cuts tiles makes as many of the smallest picture as of a large one."""
    monkeypatch.setattr(prompts, "LARGE", 16 * 16 * 3)
    checks = Parity().check(*loaded(media.idefics, tmp_path), budget=4)
    tiles = {c.name: c.inputs["pixel_values"].shape[:2] for c in checks[1:4]}
    assert all(checks) and tiles == {"picture": (1, 1), "pictures": (2, 2), "tiles": (1, 3)}


def test_a_model_that_needs_what_only_its_processor_makes(check):
    twins(*media.pix2struct())
    assert check("a", "b").code == 0
    edit_section("b/config.json", "vision_config", dense_act_fn="relu")
    result = check("a", "b", "-v")
    assert result.code == 1 and "through the reference's processor" in result.said, result.said


def overriding(model, method, change):
    """As a subclass, whose `method` has `change` applied to its keywords."""

    def overridden(self, *args, **keywords):
        return getattr(super(port_class, self), method)(*args, **change(keywords))

    port_class = type("Port", (type(model),), {method: overridden})
    model.__class__ = port_class
    return model


def with_pictures_flipped(keywords):
    pictures = {name: value.flip(0) for name, value in keywords.items() if name == "pixel_values"}
    return keywords | pictures


class TestAMethodOfThePortsOwn:
    @pytest.mark.parametrize(
        ("build", "change", "failing"),
        [
            (media.blip, lambda keywords: keywords | {"repetition_penalty": 1.5}, "greedy"),
            (media.llava_with_processor, with_pictures_flipped, "greedy with pictures"),
            (
                lambda: [decoder()],
                lambda keywords: keywords | {"no_repeat_ngram_size": 6},
                "repeating",
            ),
        ],
        ids=["picture first", "several pictures", "late"],
    )
    def test_generate(self, tmp_path, build, change, failing):
        reference, port = loaded(build, tmp_path)
        sound = overriding(copy.deepcopy(port), "generate", dict)
        assert outcome(Parity().check(reference, sound, budget=4)) == ("same", [], [])
        checks = Parity().check(reference, overriding(port, "generate", change), budget=4)
        assert names(differing(checks)) == [f"generate ({failing})"]

    def test_the_features_of_one_tower(self, tmp_path):
        reference, port = loaded(media.clip, tmp_path)

        class Port(tf.CLIPModel):
            def get_image_features(self, pixel_values, **options):
                is_alone = not options  # the forward pass gives it some
                return super().get_image_features(pixel_values * (2 if is_alone else 1), **options)

        port.__class__ = Port
        checks = Parity().check(reference, port, budget=0)
        assert names(differing(checks)) == ["get_image_features"]


class TestProcessors:
    def test_one_that_draws_random_numbers_is_the_same_as_itself(self, check):
        model, processor = media.qwen_audio()
        processor.feature_extractor.dither = 0.1
        twins(model, processor)
        result = check("a", "b")
        assert result.code == 0 and "processor" in result.out, result.said

    @pytest.mark.parametrize("build", [media.llava_with_processor, media.clip])
    @pytest.mark.parametrize(
        "change",
        [
            {"resample": 2},
            {"do_rescale": False},
            {"image_mean": [0.5] * 3},
            {"do_convert_rgb": False},
            {"size": {"shortest_edge": 20}},
        ],
        ids=lambda change: next(iter(change)),
    )
    def test_a_setting_for_pictures_is_named(self, check, build, change):
        twins(*build())
        edit_section(PROCESSOR, "image_processor", **change)
        result = check("a", "b")
        name = f"image_processor.{next(iter(change))}"
        assert result.code == 1, result.said
        assert result.out.startswith(f"DIFFERENT: the processors differ in {name}"), result.said

    def test_only_the_settings_that_act_are_blamed_and_each_needs_its_accept(self, check):
        twins(*media.llava_with_processor())
        edit_section(PROCESSOR, "image_processor", resample=2, do_convert_rgb=False, unread=3)
        acting = ["setting:image_processor.do_convert_rgb", "setting:image_processor.resample"]
        result = check("a", "b")
        assert result.code == 1 and sorted(result.accepts) == acting, result.said
        assert check("a", "b", f"--accept={acting[1]}").code == 1
        both = check("a", "b", *(f"--accept={name}" for name in acting))
        assert both.accepts == ["setting:image_processor.unread"], both.said

    def test_the_count_of_placeholders(self, check):
        twins(*media.llava_with_processor())
        edit(PROCESSOR, patch_size=4)
        result = check("a", "b")
        assert result.code == 1 and "differ in processor.patch_size" in result.said, result.said

    @pytest.mark.parametrize("old", ["{{ turn.role }}", "assistant:", None])
    def test_the_chat_template(self, check, old):
        twins(*media.llava_with_processor())
        template = Path("b/chat_template.jinja")
        if old:
            template.write_text(template.read_text().replace(old, "user"))
        else:
            template.unlink()
        result = check("a", "b")
        assert result.code == 1 and "chat_template" in result.said, result.said

    @pytest.mark.parametrize(
        "change",
        [{"sampling_rate": 8000}, {"padding_value": 1.0}, {"padding_side": "left"}],
        ids=lambda change: next(iter(change)),
    )
    def test_a_setting_for_speech_is_named(self, check, change):
        convolutions = {"conv_dim": (8, 8), "conv_kernel": (40, 20), "conv_stride": (40, 20)}
        positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        model = trained(tf.Wav2Vec2Model, tf.Wav2Vec2Config(**SIZES, **convolutions, **positions))
        twins(model, tf.Wav2Vec2FeatureExtractor())
        edit("b/preprocessor_config.json", **change)
        result = check("a", "b")
        assert result.code == 1 and next(iter(change)) in result.out.partition("\n")[0], result.said

    def test_they_are_compared_though_the_pixels_are_given(self, check):
        model, processor = media.llava_with_processor()
        twins(model, processor)
        edit_section(PROCESSOR, "image_processor", image_std=[0.5] * 3)
        batch = processor(images=torch.rand(3, 20, 20), text="<image> hi")
        Path("inputs.json").write_text(
            json.dumps(
                {name: torch.as_tensor(value[0])[None].tolist() for name, value in batch.items()}
            )
        )
        result = check("a", "b", "--inputs=inputs.json")
        assert result.code == 1 and "image_std" in result.said, result.said


class TestARecording:
    @pytest.fixture(scope="class")
    def recorded(self, tmp_path_factory):
        root = tmp_path_factory.mktemp("media")
        reference, port = loaded(media.tiling_llava, root)
        return Gate(root, reference, copy.deepcopy(reference), budget=10e6), root, port

    def test_passes_another_kernel(self, recorded):
        gate, _, port = recorded
        checks = gate.replay(port)
        assert outcome(checks) == ("same", [], [])
        assert {"picture", "pictures", "tiles", "processor"} <= set(names(checks))

    def test_finds_a_fault_in_the_tiles_alone(self, recorded):
        gate, root, _ = recorded
        port = TestAFaultOnThePathOfThePicture._faulty(
            load(f"hf:{root / 'model'}"), lambda features: len(features) == 4
        )
        assert outcome(gate.replay(port))[:2] == ("different", ["tiles"])

    def test_names_a_setting_of_the_processor(self, recorded, tmp_path):
        gate, *_ = recorded
        folder = saved(tmp_path, *media.tiling_llava())
        edit_section(folder / "processor_config.json", "image_processor", resample=2)
        (failed,) = differing(gate.replay(load(f"hf:{folder}")))
        assert [finding.candidate for finding in failed.findings] == ["image_processor.resample"]


def test_no_length_of_text_passes_the_window_of_a_tower():
    """Here no block keeps to the window, so the runs agree and only the setting is in doubt."""

    def qwen(window):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
        tower |= {"out_hidden_size": 16, "patch_size": 2, "fullatt_block_indexes": [0]}
        config = tf.Qwen2_5_VLConfig(
            text_config=media.ROOMY_TEXT | {"rope_parameters": rope},
            vision_config=tower | {"window_size": window},
            image_token_id=3,
        )
        return trained(tf.Qwen2_5_VLForConditionalGeneration, config)

    verdict, _, gaps = outcome(Parity().check(qwen(8), qwen(16), budget=0))
    assert verdict == "unsure" and "setting:vision_config.window_size" in gaps
