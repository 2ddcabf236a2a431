"""`bisect`: its verdict, the places that it names, and what it says of them."""

import copy
import inspect

import pytest
import torch
from torch import nn

from pytest_parity import Parity, UsageError
from tests.localize import ports
from tests.localize.ports import WIDTH, Calling, X, bisect, encoders, linears, noise, places, scaled


def test_a_reference_patched_to_itself_shows_no_error():
    for model, x in ((ports.reference(), X), (ports.convolutional(True), noise(2, 3, 8, 8))):
        check = bisect(model, copy.deepcopy(model), x)
        assert check and len(check.places) > 5, check
        assert {(place.error, place.verdict) for place in check.places} == {(0, "ok")}


def test_a_correct_port_passes_and_is_judged_in_full():
    check = bisect(*encoders())
    assert check and check.notes == (), check
    assert check.coverage.parameters == check.coverage.total_parameters > 20_000
    assert check.coverage.calls == check.coverage.total_calls


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("layers.0.norm1", "tower.0.pre_mix"),
        ("layers.0.q", "tower.0.mix.query"),
        ("layers.1.k", "tower.1.mix.key"),
        ("layers.1.o", "tower.1.mix.merge"),
        ("layers.2.mlp.0", "tower.2.feed.up"),
        ("layers.2.mlp.2", "tower.2.feed.down"),
        ("head", "out"),
    ],
)
@pytest.mark.parametrize("factor", [1.001, -3])
def test_the_innermost_faulty_module_is_named_on_both_sides(ours, theirs, factor):
    reference, candidate = encoders()
    check = bisect(reference, scaled(candidate, theirs, factor))
    assert [(f.reference, f.candidate) for f in check.findings] == [(ours, theirs)], check
    assert check.findings[0].error > 100 * check.findings[0].noise > 0
    assert check.findings[0].inputs_agree


def test_a_fault_in_functional_code_is_placed_in_the_enclosing_module_with_its_source():
    reference, candidate = encoders()
    candidate.tower[1].feed.approximate = "tanh"
    (finding,) = bisect(reference, candidate).findings
    assert (finding.candidate, finding.reference) == ("tower.1.feed", "layers.1.mlp.1")
    file, _, line = finding.source.rpartition(":")
    lines, start = inspect.getsourcelines(ports.Feed)
    assert file == ports.__file__ and start <= int(line) < start + len(lines)


def test_a_fault_in_the_models_own_code_names_the_next_module_to_run():
    parts = linears("ab")
    reference = Calling(lambda m, x: m.b(m.a(x).relu()), **parts)
    check = bisect(reference, Calling(lambda m, x: m.b(m.a(x).abs()), **parts))
    assert places(check) == ["b"] and "wrong before b is called" in str(check), check
    assert not check.findings[0].inputs_agree


def test_a_repair_moves_a_finding_to_the_earlier_module_that_it_changed():
    class Shift(nn.Module):
        def forward(self, x):
            return x + torch.arange(WIDTH)

    parts = linears("ab")
    ours = Calling(lambda m, x: m.b(nn.functional.gelu(m.a(x)) + torch.arange(WIDTH)), **parts)
    theirs = nn.Sequential(parts["a"], nn.GELU("tanh"), Shift(), parts["b"])
    (finding,) = bisect(ours, theirs).findings
    assert (finding.candidate, finding.cause, finding.details) == ("1", "activation", ())


def test_a_lengthened_sequence_is_not_taken_for_the_shorter_one_in_it():
    def rest(model, h):
        return model.norm(torch.cat([h[:, :1] * 0, h], 1) + model.table.weight)

    table, norm = ports.seeded(nn.Embedding, 8, WIDTH), ports.seeded(nn.LayerNorm, WIDTH)
    parts = {**linears("a"), "table": table, "norm": norm}
    ours = Calling(lambda m, x: rest(m, m.drop(m.a(x).tanh())), drop=nn.Dropout(), **parts)
    theirs = Calling(lambda m, x: rest(m, m.a(x).tanh()), **parts)
    theirs.table.weight.data.zero_()
    (finding,) = bisect(ours, theirs).findings
    assert finding.cause == "weight-differs" and "table.weight" in finding.message


def test_an_input_in_other_units_is_found_inside_its_padding():
    conv = ports.seeded(nn.Conv2d, 3, 4, 5, padding=2)
    bare = copy.deepcopy(conv)
    bare.padding = (0, 0)
    theirs = Calling(lambda m, x: m.c(nn.functional.pad(x / 255, [2] * 4)), c=bare)
    (finding,) = bisect(nn.Sequential(conv), theirs, noise(2, 3, 12, 12)).findings
    assert (finding.cause, finding.confirmed) == ("scale", True)


def test_a_square_image_on_its_side_is_not_blamed_on_the_kernel():
    ours, x = ports.convolutional(), noise(2, 3, 8, 8)
    (finding,) = bisect(ours, Calling(lambda m, x: m.net(x.mT), net=ours), x).findings
    assert (finding.cause, finding.confirmed) == ("layout", True)


def test_a_port_that_holds_every_image_on_its_side_is_correct():
    ours, x = ports.convolutional()[:6], noise(2, 3, 8, 8)
    theirs = Calling(lambda m, x: m.net(x.mT).mT, net=ours)
    for conv in theirs.net[::3]:
        conv.weight.data = conv.weight.data.mT.contiguous()
    assert (check := bisect(ours, theirs, x)), check
    assert places(bisect(ours, scaled(theirs, "net.0"), x)) == ["net.0"]


def test_blocks_in_another_order_are_one_finding_after_the_faults_before_them():
    ours, theirs = encoders(4)
    theirs.tower[1], theirs.tower[2] = theirs.tower[2], theirs.tower[1]
    check = bisect(ours, scaled(theirs, "tower.0.feed.up"))
    assert places(check) == ["tower.0.feed.up", "tower.1"], check
    assert check.findings[1].message.endswith(
        "tower.1 has those of layers.2, tower.2 has those of layers.1"
    )


def test_parallel_blocks_in_another_order_hide_no_later_fault():
    def both(model, x):
        return model.out(model.pair[0](x) + model.pair[1](x))

    pair = nn.ModuleList(ports.seeded(ports.Feed, seed=seed) for seed in (1, 2))
    ours, theirs = (Calling(both, pair=p, out=linears("o")["o"]) for p in (pair, pair[::-1]))
    assert places(bisect(ours, scaled(theirs, "out"))) == ["out"]


def test_one_module_used_for_every_layer_is_noted():
    ours, theirs = encoders()
    assert not bisect(ours, scaled(copy.deepcopy(theirs), "out")).notes
    theirs.tower = nn.ModuleList([theirs.tower[2]] * 3)
    check = bisect(ours, theirs)
    assert not check and any("reuses tower.0.pre_mix" in note for note in check.notes), check


def test_a_fault_after_the_last_module_is_seen():
    parts = linears("ab")
    reference = Calling(lambda m, x: m.b(m.a(x)).softmax(-1), **parts)
    check = bisect(reference, Calling(lambda m, x: m.b(m.a(x)).softmax(1), **parts))
    assert places(check) == [""], check


def test_a_gross_fault_hides_no_faint_one_and_nothing_inherited_is_reported():
    reference, candidate = encoders()
    merge = candidate.tower[0].mix.merge
    merge.weight.data = merge.weight.data.T.contiguous()
    candidate.tower[1].pre_feed.eps = 1e-6
    candidate.tower[2].feed.approximate = "tanh"
    check = bisect(reference, candidate)
    assert places(check) == ["tower.0.mix.merge", "tower.1.pre_feed", "tower.2.feed"], check


def test_weights_that_were_never_loaded_are_each_found():
    reference, candidate = encoders(1)
    for layer in (candidate.tower[0].feed.up, candidate.out):
        layer.weight.data, layer.bias.data = noise(*layer.weight.shape), noise(*layer.bias.shape)
    assert places(bisect(reference, candidate)) == ["tower.0.feed.up", "out"]


def test_an_epsilon_that_the_values_cannot_show_is_found_in_the_settings():
    reference, candidate = encoders(1)
    candidate.tower[0].pre_mix.eps = 1e-6
    check = bisect(reference, candidate, X * 100)
    assert all(row.ok for row in check.rows) and not check
    assert [(f.candidate, f.cause) for f in check.findings] == [("tower.0.pre_mix", "norm-epsilon")]


def looping(wrong_from):
    def run(model, x):
        state = x[:, 0]
        for step in range(x.shape[1]):
            state = model.cell(state + x[:, step], step)
        return model.out(state)

    def step(cell, state, number):
        return torch.tanh(cell.a(state)) * (1.01 if number >= wrong_from else 1)

    parts = linears(["a", "out"])
    return Calling(run, cell=Calling(step, a=parts["a"]), out=parts["out"])


def test_a_loop_gives_its_first_bad_call():
    check = bisect(looping(99), looping(4))
    assert [(f.candidate, f.call) for f in check.findings] == [("cell", 4)], check
    assert "3 of its 7 calls differ" in str(check)


def test_models_with_nothing_in_common_still_get_a_verdict():
    parts = linears("ab")
    reference = Calling(lambda m, x: m.b(m.a(x).relu()), **parts)
    weights = {
        f"{name}_{role}": tensor
        for name, part in parts.items()
        for role, tensor in part.named_parameters()
    }

    def flat(act):
        def run(m, x):
            return act(x @ m.a_weight.T + m.a_bias) @ m.b_weight.T + m.b_bias

        return Calling(run, **weights)

    right, wrong = bisect(reference, flat(torch.relu)), bisect(reference, flat(torch.abs))
    assert right and not wrong and not any(places(wrong))
    assert "whether the reference computes their values" in " ".join(right.notes), right
    assert any("return act(" in line.text for line in wrong.findings[0].lines), wrong


def test_a_candidate_that_raises_is_placed_where_it_did_with_the_faults_before():
    reference, candidate = encoders()
    candidate.tower[1].feed.down = nn.Linear(47, WIDTH)
    check = bisect(reference, scaled(candidate, "tower.0.mix.value"))
    assert places(check) == ["tower.0.mix.value", "tower.1.feed.down"], check
    assert check.findings[1].cause == "error" and "cannot be multiplied" in str(check)


def test_a_reference_that_raises_fails_the_check():
    reference, candidate = encoders(1)
    reference.head = nn.Linear(3, 3)
    check = bisect(reference, candidate)
    assert [f.cause for f in check.findings] == ["error"] and "reference raised" in str(check)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_the_first_value_that_is_not_finite_is_placed_once(value):
    reference, candidate = encoders()
    candidate.tower[1].feed.up.weight.data[3, 4] = value
    check = bisect(reference, candidate)
    assert places(check) == ["tower.1.feed.up"], check


def test_nan_on_both_sides_does_not_pass():
    x = X.clone()
    x[0, 0, 0] = float("nan")
    check = bisect(*encoders(1), x)
    assert [f.cause for f in check.findings] == ["non-finite"], check


def test_dropout_left_on_is_placed():
    reference = ports.seeded(lambda: nn.Sequential(*linears("ab").values()))
    reference.insert(1, nn.Dropout(0.3).eval())
    candidate = copy.deepcopy(reference).train()
    check = bisect(reference, candidate)
    assert [(f.candidate, f.cause) for f in check.findings] == [("1", "training-mode")], check
    check = bisect(candidate, reference)
    assert [f.cause for f in check.findings] == ["training-mode"], check
    assert "the reference disagrees with itself" in " ".join(check.notes)


def test_an_output_on_one_side_only_fails_unless_it_is_ignored():
    reference, candidate = encoders(1)
    how = {"ref_call": lambda m, x: {"y": m(x), "x": x}, "cand_call": lambda m, x: {"y": m(x)}}
    assert [f.cause for f in bisect(reference, candidate, **how).findings] == ["structure"]
    assert bisect(reference, candidate, ignore="x", **how)


def test_a_fault_that_an_argmax_hides_is_found():
    reference, candidate = encoders(1)
    how = dict.fromkeys(("ref_call", "cand_call"), lambda m, x: m(x).argmax(-1))
    assert bisect(reference, candidate, **how)
    for factor in (1.0001, 1.01):
        check = bisect(
            reference, scaled(copy.deepcopy(candidate), "tower.0.feed.up", factor), **how
        )
        assert places(check) == ["tower.0.feed.up"], check


def test_a_given_tolerance_is_what_outputs_and_inner_places_are_held_to():
    reference, candidate = encoders()
    assert bisect(reference, candidate, atol=1e-4).rows[0].allowed.source == "given"
    assert not bisect(reference, candidate, atol=1e-12)
    candidate.tower[1].feed.approximate = "tanh"
    check = bisect(reference, candidate, atol=1e-2)
    assert check and "within the given tolerance: tower.1.feed" in check.notes[-1], check
    assert places(bisect(reference, candidate, atol=1e-6)) == ["tower.1.feed"]


def test_a_call_that_runs_the_other_model_fails():
    reference, candidate = encoders()
    check = bisect(reference, candidate, cand_call=lambda model, x: reference(x))
    assert not check and "no layer of the candidate ran" in str(check)


def test_a_shallow_copy_is_noted():
    reference, _ = encoders()
    assert "share weights in memory" in bisect(reference, copy.copy(reference)).notes[-1]


def test_autocast_is_a_lower_precision_and_hides_no_fault():
    def autocast(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    reference = nn.Sequential(nn.Linear(X.shape[-1], 64), nn.GELU(), nn.Linear(64, 32))
    candidate = copy.deepcopy(reference)
    assert bisect(reference, candidate, cand_call=autocast)
    candidate[1].approximate = "tanh"
    assert places(bisect(reference, candidate, cand_call=autocast)) == ["1"]


def test_exchanged_layers_are_two_findings():
    width = X.shape[-1]
    layers = (
        nn.Linear(width, width),
        nn.GELU(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 4),
    )
    reference = nn.Sequential(*layers)
    candidate = copy.deepcopy(reference)
    candidate[0], candidate[2] = candidate[2], candidate[0]
    assert places(bisect(reference, candidate)) == ["0", "2"]


def test_lazy_layers_that_were_never_loaded():
    models = [nn.Sequential(nn.Tanh(), nn.LazyLinear(4)) for _ in range(2)]
    models[0](X)
    assert places(bisect(*models)) == ["1"]


def test_what_is_not_a_model_is_refused():
    with pytest.raises(UsageError, match="model"):
        bisect(torch.relu, torch.relu)


class TestInAStage:
    def test_one_that_fails_goes_on_to_the_place(self):
        check = Parity().stage("encoder", ports.reference(), ports.faulty_candidate(), inputs=X)
        assert places(check) == ["tower.0.mix.value", "tower.2.feed"], check

    def test_so_does_one_between_lambdas(self):
        reference, candidate = ports.reference(), ports.faulty_candidate()
        check = Parity().stage(
            "pooled", lambda x: reference(x).mean(1), lambda x: candidate(x).mean(1), inputs=X
        )
        assert places(check) == ["tower.0.mix.value", "tower.2.feed"], check

    def test_one_that_passes_calls_each_side_once(self):
        models, calls = encoders(), []
        for model in models:
            model.register_forward_hook(lambda model, *_: calls.append(model))
        check = Parity().stage("encoder", *models, inputs=X, atol=1e-4)
        assert check and calls == list(models) and check.coverage is None


class TestRules:
    """Two layers of one size on one input, whose weights are both wrong, fit either way round."""

    def models(self):
        reference = Calling(lambda m, x: m.a(x) * m.b(x).tanh(), **linears("ab"))
        return reference, Calling(lambda m, x: m.q(x).tanh() * m.p(x), **linears("pq"))

    @pytest.mark.parametrize(
        "rules",
        [{"p": "a", "q": "b"}, {"p.weight": "a.weight", "q.weight": (["b.weight"], lambda w: w)}],
    )
    def test_they_say_which_layers_match(self, rules):
        def pairs(**how):
            return {(f.candidate, f.reference) for f in bisect(*self.models(), **how).findings}

        assert pairs(rules=rules) == {("p", "a"), ("q", "b")} != pairs()

    def test_a_wrong_name_gets_a_suggestion(self):
        with pytest.raises(
            UsageError, match="no layer or weight 'a.weigth'; did you mean 'a.weight'"
        ):
            bisect(*self.models(), rules={"p": "a.weigth"})


def test_the_debug_log_tells_each_run_and_each_decision(caplog):
    runs = []

    def call(model, x):
        runs.append(model)
        return model(x)

    reference = Calling(lambda m, x: m.b(m.a(x)), **linears("ab"))
    candidate = scaled(Calling(lambda m, x: m.b(m.a(x)), **linears("ab")), "b")
    with caplog.at_level("DEBUG", "pytest_parity"):
        bisect(reference, candidate, ref_call=call, cand_call=call)
    assert sum(line.startswith("run the ") for line in caplog.messages) == len(runs)
    assert "run the candidate to match its tensors" in caplog.messages
    assert "local_noise: the result of b is judged 'fault': its error is" in caplog.text
    assert "other_weights confirms weight-differs" in caplog.text
