"""Windows, ropes and tables that only a long input shows are judged, and no such input is run."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers as tf
from torch import nn

from fixtures import gguf_files
from fixtures.exports import export_with_optimum, job
from fixtures.folders import TEXT, decoder, edit, saved, trained, twins
from pytest_parity import Parity, load
from pytest_parity.checks import check as driver
from tests.verdict.test_recorded_check import Gate, outcome

DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
FAR = {"max_position_embeddings": 131072}
SAME = ("same", [], [])
PAST_THE_WINDOW = "agrees up to 32,768 tokens, differs from 32,769, where sliding_window is 32,768"
# Enough to let the step run, and too few for `probe` to try a longer input itself.
BUDGET = 2


def checked(reference, candidate, **options):
    return Parity().check(reference, candidate, **{"budget": BUDGET} | options)


def fault(checks):
    assert outcome(checks)[:2] == ("different", ["long inputs"]), outcome(checks)
    return next(check for check in checks if check.differs)


def windowed(window=32768):
    return decoder("mistral", sliding_window=window, **FAR)


def scaled():
    return decoder(max_position_embeddings=8192, rope_parameters=dict(DYNAMIC))


def eager(model):
    port = copy.deepcopy(model)
    port.set_attn_implementation("eager")
    return port


def ignoring_its_window(model):
    port = copy.deepcopy(model)
    port.model.config = copy.deepcopy(port.config)
    port.model.config.sliding_window = None
    return port


def lengths_run(model):
    lengths = []
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, given: lengths.append(given[0].shape[1])
    )
    return lengths


class WithoutACache(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        return self.model(input_ids, attention_mask, position_ids).logits


class TestAWindow:
    def test_is_passed_in_another_kernel_with_no_long_input(self):
        model = windowed()
        port = eager(model)
        lengths = lengths_run(port)
        checks = checked(model, port)
        assert outcome(checks) == SAME and max(lengths) < 32
        assert any("131,070 tokens" in note for note in checks[0].notes)

    def test_that_a_port_of_real_size_ignores(self):
        model = windowed()
        port = ignoring_its_window(model)
        for side in (model, port):  # size, at no cost in time
            side.ballast = nn.Parameter(torch.zeros(20_000_001))
        check = fault(checked(model, port))
        assert check.trigger == PAST_THE_WINDOW and check.findings[0].cause == "mask"

    @pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
    def test_that_is_off_by_one(self, cli, dtype):
        a, b = twins(windowed())
        flags = f"--budget={BUDGET}", f"--candidate-option=dtype={dtype}"
        assert cli("check", a, b, *flags).code == 0
        edit(b / "config.json", sliding_window=32769)
        result = cli("check", a, b, *flags)
        assert result.code == 1 and PAST_THE_WINDOW in result.said, result.said
        assert "sliding_window is 32769, and the outputs agree with 32768" in result.said

    def test_in_a_model_with_no_head(self):
        model = windowed().model
        assert outcome(checked(model, eager(model))) == SAME
        assert fault(checked(model, windowed(None).model)).trigger == PAST_THE_WINDOW

    def test_on_the_other_layers(self):
        kinds = ["sliding_attention", "full_attention"]
        model, port = (
            decoder("gemma2", num_hidden_layers=2, sliding_window=32768, layer_types=order, **FAR)
            for order in (kinds, kinds[::-1])
        )
        assert fault(checked(model, port)).findings[0].setting == ("layer_types", kinds)

    def test_stays_a_gap_where_a_side_has_no_cache(self):
        (gap,) = checked(windowed(), WithoutACache(windowed()))[0].gaps
        assert gap.name == "length:sliding_window" and "the candidate has no cache" in gap.message

    def test_stays_a_gap_where_its_cache_would_pass_the_memory_budget(self, monkeypatch):
        model = windowed()
        monkeypatch.setenv("PARITY_MEMORY_MB", "4")
        (gap,) = checked(model, eager(model))[0].gaps
        assert gap.name == "length:sliding_window" and "PARITY_MEMORY_MB=5" in gap.message
        monkeypatch.setenv("PARITY_MEMORY_MB", "5")
        assert outcome(checked(model, eager(model))) == SAME

    def test_is_no_chunk_of_the_work(self):
        """A loop over chunks of a long input runs only on a real one."""
        model = decoder(**FAR)
        port = eager(model)
        port.config.query_chunk_size = 16384
        assert outcome(checked(model, port)) == ("unsure", [], ["length:query_chunk_size"])


class TestARope:
    def test_that_lost_its_dynamic_scaling(self, cli):
        a, b = twins(scaled())
        edit(b / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 1e4})
        result = cli("check", a, b, f"--budget={BUDGET}")
        assert result.code == 1 and "agrees up to 8,192 tokens, differs from 8,193" in result.said
        assert "rope: the configs differ in rope_parameters.rope_type" in result.said

    def test_that_keeps_state_is_left_as_it_was(self):
        model = scaled()
        rope = model.model.rotary_emb
        frequencies = rope.inv_freq.clone()
        assert outcome(checked(model, eager(model))) == SAME
        assert rope.max_seq_len_cached == 8192 and torch.equal(rope.inv_freq, frequencies)

    def test_is_judged_by_position_ids_alone(self):
        assert outcome(checked(scaled(), WithoutACache(scaled()))) == SAME
        unscaled = WithoutACache(decoder(max_position_embeddings=8192))
        assert "differs from 8,193" in fault(checked(scaled(), unscaled)).trigger

    def test_with_one_wrong_long_factor(self):
        def phi3(last):
            rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4}
            rope["long_factor"] = [1.0, 2.0, 3.0, last]
            settings = {"original_max_position_embeddings": 16384, "pad_token_id": 0}
            return decoder("phi3", rope_parameters=rope, **settings, **FAR)

        assert outcome(checked(phi3(4.0), eager(phi3(4.0)))) == SAME
        check = fault(checked(phi3(4.0), phi3(5.0)))
        assert "differs from 16,385" in check.trigger
        assert check.findings[0].setting == ("rope_parameters.long_factor", [1.0, 2.0, 3.0, 4.0])

    @pytest.mark.parametrize("options", [{}, {"atol": 1e-4}])
    def test_may_round_its_angles_otherwise(self, options):
        model = decoder(**FAR)
        port = eager(model)

        def in_float64(rope, given, keywords, _):
            frequencies = 1e4 ** -(torch.arange(0, 8, 2, dtype=torch.float64) / 8)
            angles = (keywords["position_ids"][..., None] * frequencies).repeat(1, 1, 2)
            return angles.cos().to(given[0].dtype), angles.sin().to(given[0].dtype)

        port.model.rotary_emb.register_forward_hook(in_float64, with_kwargs=True)
        checks = checked(model, port, **options)
        assert outcome(checks) == SAME
        assert any("position ids up to 131,069" in note for note in checks[0].notes)

    def test_whose_table_ends_early(self):
        model = decoder(**FAR)
        port = copy.deepcopy(model)

        def clamped(rope, given, keywords):
            return given, {"position_ids": keywords["position_ids"].clamp(max=19_999)}

        port.model.rotary_emb.register_forward_pre_hook(clamped, with_kwargs=True)
        assert (
            fault(checked(model, port)).trigger == "agrees up to 20,000 tokens, differs from 20,001"
        )


class TestATableOfPositions:
    @pytest.fixture
    def model(self):
        config = tf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, n_positions=8192)
        return trained(tf.GPT2LMHeadModel, config)

    def test_that_is_mostly_zero(self, model):
        port = copy.deepcopy(model)
        port.transformer.wpe.weight.data[2048:] = 0
        assert outcome(checked(model, port))[0] == "different"

    def test_whose_far_rows_are_never_looked_up(self, model):
        port = copy.deepcopy(model)
        port.transformer.wpe.register_forward_pre_hook(lambda _, given: given[0] % 4096)
        assert (
            fault(checked(model, port)).trigger == "agrees up to 4,096 tokens, differs from 4,097"
        )

    def test_of_an_encoder(self):
        config = tf.BertConfig(**TEXT | {"max_position_embeddings": 8192})
        model = trained(tf.BertModel, config)
        port = eager(model)
        assert outcome(checked(model, port)) == SAME
        table = port.embeddings.position_embeddings
        table.register_forward_pre_hook(lambda _, given: given[0].clamp(max=5000))
        assert "differs from 5,002" in fault(checked(model, port)).trigger


def test_a_port_that_counts_holes_otherwise_is_no_fault():
    """It takes position ids as a mere start. Real inputs cannot tell, so the window stays a gap."""
    model = windowed()
    port = copy.deepcopy(model)

    def by_its_mask(inner, given, keywords):
        mask, cache = keywords["attention_mask"], keywords.get("cache")
        if cache is not None and mask is not None:
            keywords["position_ids"] = (mask.cumsum(1) - 1)[:, -keywords["input_ids"].shape[1] :]
        return given, keywords

    port.model.register_forward_pre_hook(by_its_mask, with_kwargs=True)
    assert outcome(checked(model, port)) == ("unsure", [], ["length:sliding_window"])


def test_equal_code_and_settings_need_no_far_run():
    model, port = windowed(), windowed()
    furthest = []
    for side in (model, port):
        side.model.rotary_emb.register_forward_pre_hook(
            lambda _, given, keywords: furthest.append(int(keywords["position_ids"].max())),
            with_kwargs=True,
        )
    assert outcome(checked(model, port)) == SAME and max(furthest) < 64


class TestARecording:
    @pytest.fixture(autouse=True)
    def few_probes(self, monkeypatch):
        monkeypatch.setattr("pytest_parity.checks.probing.search.plan", lambda *_: [])

    def test_finds_what_the_live_check_does(self, tmp_path):
        lengths = {"sliding_window": 4096, "max_position_embeddings": 8192}
        model = decoder("mistral", rope_parameters=dict(DYNAMIC), **lengths)
        gate = Gate(tmp_path, model, copy.deepcopy(model))
        assert outcome(gate.replay(eager(model))) == SAME
        check = fault(gate.replay(ignoring_its_window(model)))
        assert "differs at 4,100, where sliding_window is 4,096" in check.trigger
        assert "differs from 8,193" in fault(gate.replay(decoder("mistral", **lengths))).trigger

    def test_from_before_this_step_keeps_its_gap(self, tmp_path, monkeypatch):
        model = windowed()
        with monkeypatch.context() as patch:
            patch.delitem(driver.STEPS, "long inputs")
            gate = Gate(tmp_path, model, copy.deepcopy(model))
        assert outcome(gate.replay(copy.deepcopy(model))) == SAME
        assert outcome(gate.replay(eager(model))) == ("unsure", [], ["length:sliding_window"])


class TestMlx:
    def test_with_a_window_on_some_layers(self, tmp_path):
        settings = {"num_hidden_layers": 4, "sliding_window": 32768, "head_dim": 8}
        folder = saved(tmp_path, decoder("cohere2", **settings, **FAR))
        edit(folder / "config.json", rope_theta=1e4)
        model = load(f"hf:{folder}")
        assert outcome(checked(model, load(f"mlx:{folder}"))) == SAME
        narrower = load(f"mlx:{folder}", sliding_window=32767)
        assert "differs from 32,768" in fault(checked(model, narrower)).trigger

    def test_with_a_window_that_it_ignores(self, tmp_path):
        folder = saved(tmp_path, model := windowed())
        assert fault(checked(model, load(f"mlx:{folder}"))).trigger == PAST_THE_WINDOW

    def test_with_a_scaling_that_it_reads_under_an_older_name(self, tmp_path):
        folder = saved(tmp_path, model := scaled())
        check = fault(checked(model, load(f"mlx:{folder}")))
        assert "where max_position_embeddings is 8,192" in check.trigger
        edit(folder / "config.json", rope_scaling=DYNAMIC)
        assert outcome(checked(model, load(f"mlx:{folder}"))) == SAME


@pytest.mark.slow
class TestOptimumsGraphs:
    @pytest.fixture(scope="class")
    def graphs(self, tmp_path_factory):
        root = tmp_path_factory.mktemp("graphs")
        models = {"windowed": windowed(), "unbounded": windowed(None), "scaled": scaled()}
        export_with_optimum(
            *(
                job(saved(root / "source" / name, model), root / name, "text-generation-with-past")
                for name, model in models.items()
            )
        )
        return {name: load(f"onnx:{root / name / 'model.onnx'}") for name in models}

    def test_with_the_window(self, graphs):
        assert outcome(checked(windowed(), graphs["windowed"])) == SAME

    def test_without_it(self, graphs):
        assert fault(checked(windowed(), graphs["unbounded"])).trigger == PAST_THE_WINDOW

    def test_with_one_that_no_setting_names(self, graphs):
        check = fault(checked(windowed(None), graphs["windowed"]))
        assert check.trigger == "agrees up to 32,768 tokens, differs from 32,769"

    def test_whose_trace_lost_the_dynamic_scaling(self, graphs):
        assert "differs from 8,193" in fault(checked(scaled(), graphs["scaled"])).trigger


@pytest.mark.slow
class TestLlamaCpp:
    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("gguf")
        narrow = FAR | {"hidden_size": 64, "intermediate_size": 64, "sliding_window": 32768}
        layers = {"num_hidden_layers": 4, "sliding_window_pattern": 4, "rotary_pct": 1.0}
        gguf_files.tiny(folder, {"mistral": narrow, "cohere2": narrow | layers})
        for file in (
            *folder.glob("*/tokenizer*"),
            *folder.glob("*/vocab.json"),
            *folder.glob("*/merges.txt"),
        ):
            file.unlink()  # comparing those would take most of the time
        return folder

    def checks(self, folder, name, python):
        return checked(
            load(f"hf:{folder / name}"), load(f"gguf:{folder / name}.gguf", python=python)
        )

    def test_with_the_window(self, folder, program):
        assert outcome(self.checks(folder, "cohere2", program("llama"))) == SAME

    def test_a_file_with_no_window(self, folder, program):
        check = fault(self.checks(folder, "mistral", program("llama")))
        assert check.trigger == PAST_THE_WINDOW
        assert "only the reference states" in check.findings[0].message


PEAK = """
import resource, sys, torch
from pytest_parity import Parity, load

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

sides = load(f"hf:{sys.argv[1]}"), load(f"hf:{sys.argv[1]}", attn_implementation="eager")
with torch.no_grad():
    outputs = [side(torch.ones(1, 1025, dtype=torch.long)).logits for side in sides]
del outputs
plain = peak()
assert all(Parity().check(*sides))
print(peak() - plain)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units")
def test_probe_keeps_to_the_memory_budget_with_a_large_vocabulary(tmp_path, monkeypatch):
    folder = saved(tmp_path, decoder(vocab_size=32_000))
    monkeypatch.setenv("PARITY_MEMORY_MB", "128")
    done = subprocess.run([sys.executable, "-c", PEAK, folder], capture_output=True, text=True)
    assert done.returncode == 0 and int(done.stdout) < 128, done.stdout + done.stderr


def test_probe_finds_a_fault_in_logits_that_it_thinned(monkeypatch):
    monkeypatch.setenv("PARITY_MEMORY_MB", "1")
    model, port = windowed(200), windowed(None)
    check = next(check for check in checked(model, port, budget=300) if check.differs)
    assert check.name == "probe" and check.trigger == "agrees up to 200 tokens, differs from 201"
    assert check.rows[0].shape == (1, 201, TEXT["vocab_size"])
