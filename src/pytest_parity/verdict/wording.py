"""Each kind of gap in words: what was not judged, and how to close it."""

from __future__ import annotations

from typing import NamedTuple

from .gaps import Gap, GapKind

_OTHER = {
    "reference": "candidate",
    "candidate": "reference",
    "source": "target",
    "target": "source",
}


class Words(NamedTuple):
    """Templates, with `{subject}`, `{side}`, the `{other}` side, and the gap's facts by number."""

    message: str
    remedy: str = ""


WORDS = {
    GapKind.UNLOADED: Words(
        "the {side}'s checkpoint has no values for {0}, which its loader left at random",
        "mend the names in the checkpoint, or load it as the class that it was saved from",
    ),
    GapKind.HEAD: Words(
        "the {side}'s config names no class, so its checkpoint's {0} went unused",
        "name the class, as in --{side}-option 'architectures=[\"CLASS\"]'",
    ),
    GapKind.UNREACHED: Words(
        "no run reached the {side}'s {subject}, and the two sides do not share its code",
        "give inputs that reach it, such as a picture's, in --inputs FILE or inputs=",
    ),
    GapKind.LONE_WEIGHT: Words(
        "only the {side} has {0}, and no run has read all of that",
        "port it to the {other}, or give inputs that reach it",
    ),
    GapKind.OTHER_VALUES: Words(
        "no run has judged {0}, with no equal in the reference",
        "convert it again, or see how it differs with `parity diff`",
    ),
    GapKind.UNCOMPARED: Words(
        "a run reads only a part of the {side}'s {0}, and the weights were not compared: {1}",
        "name the model itself, or compare the checkpoints with `parity diff`",
    ),
    GapKind.ROUNDING: Words(
        "{0} cannot be quantised again to the same values, as with an importance matrix, so a "
        "change about as small as their rounding would not show",
        "check the file in 16 or 32 bits that this one was made from",
    ),
    GapKind.NO_ROUNDING: Words(
        "no weight of the reference rounds to {0}",
        "quantise it again from this reference",
    ),
    GapKind.PLACEHOLDERS: Words(
        "both sides have empty placeholders for {0}, such as {1}",
        "gather the shards into one checkpoint first, as DeepSpeed's zero_to_fp32.py does",
    ),
    GapKind.UNREAD: Words(
        "{subject!r} was not compared: {0}",
        "convert it to a format that can be read, or leave it out with --ignore or ignore=",
    ),
    GapKind.INPUT: Words(
        "the {side} takes no {subject}, so {0} was not tried",
        "give the {side} that input",
    ),
    GapKind.UNTRIED: Words(
        "no run was given the optional input {subject}, and the two sides' code differs",
        "give it with the other inputs, in --inputs FILE or inputs=",
    ),
    GapKind.CACHE: Words(
        "the {side}'s cache was never used, as no output is known to fill {0}",
        "name each output of the cache as its input, with `present` in the place of `past`",
    ),
    GapKind.OUTPUT: Words(
        "only the {side} gives {subject}, so it was not compared",
        "have the {other} return it too, under that name",
    ),
    GapKind.OPAQUE_OUTPUT: Words(
        "the {side}'s output {subject} is a {0}, which cannot be compared",
        "return its tensors, numbers or text",
    ),
    GapKind.BLANK: Words(
        "no output holds anything but zeros or infinities",
        "check that the weights are loaded, or give other inputs",
    ),
    GapKind.NOISE: Words(
        "its noise is so large that the limit is {0}",
        "give inputs like the model's real ones, or a limit of your own",
    ),
    GapKind.SETTING: Words(
        "the configs differ in {subject} ({0} against {1}), and nothing shows that to be harmless",
        "give both sides one value",
    ),
    GapKind.FILE: Words(
        "the two sides differ in {0}{1}, and nothing shows that to be harmless",
        "ship the same on both sides",
    ),
    GapKind.LONE_FILE: Words("only {the_side} has {0}", "ship that with the {other} too"),
    GapKind.BROKEN: Words(
        "the {side}'s {subject} does not load, so it was not compared: {0}",
        "mend its files, or install what it needs",
    ),
    GapKind.OPERATORS: Words(
        "the graphs have other operators or wiring: {0}",
        "run both with `parity check`, which tells whether they compute the same",
    ),
    GapKind.BRANCH: Words(
        "the {side}'s {subject} chooses between branches, and a run takes only one",
        "export the model with no branch, or check an input for each and then accept this",
    ),
    GapKind.UNREACHED_VALUES: Words(
        "the weights of {0} differ where these inputs do not reach; see parity.weights",
        "compare them with parity.weights",
    ),
    GapKind.PARTLY_RUN: Words(
        "judged only {0} of the parameters: {1}", "give inputs that reach the rest"
    ),
    GapKind.LENGTH: Words(
        "no input was long enough to pass {subject}={0}",
        "give a longer input, or set it lower on both sides for the check",
    ),
    GapKind.EXPERTS: Words(
        "no run chose every expert in the {side}'s {0}, which has no equal on the other side",
        "give a longer and more varied input",
    ),
    GapKind.DECODING: Words(
        "decoding was not checked, as {0}", "compare it with parity.decode and steps of your own"
    ),
    GapKind.MEMORY: Words(
        "memory ran out at {0}, so nothing larger was tried",
        "free some, or start from a smaller input",
    ),
    GapKind.LAYERS: Words(
        "only the first {0} of {1} blocks were loaded",
        "check the whole model, without --layers",
    ),
    GapKind.RECORDING: Words(
        "the recording of the reference lacks {0}",
        "renew it with --parity-record, or run the reference itself with --parity-live",
    ),
    GapKind.DIFFERENCE: Words("{0}"),
    GapKind.HALF_PRECISION: Words("a fault below {subject} noise is unseen{0}"),
    GapKind.NOT_UPCAST: Words("the limit is a coarser one, as the {side} cannot be upcast"),
    GapKind.NOT_RERUN: Words("the limit is a coarser one, as a side cannot be rerun"),
    GapKind.UNMEASURED: Words(
        "the limit is derived from the dtype, as the noise could not be measured"
    ),
    GapKind.UNMEASURED_INSIDE: Words("the limit is coarse where no noise was measured: {0}"),
    GapKind.SMALL_SLICES: Words(
        "{0} of axis {1}, {2} times smaller than the whole, differ by {3} relative; compare them "
        "apart"
    ),
    GapKind.NOTHING_INSIDE: Words("nothing inside could be judged{0}"),
    GapKind.PARTLY_INSIDE: Words("judged only {0} of the parameters: {1}"),
    GapKind.UNLIKE_INSIDE: Words(
        "these are unlike the reference's, though nothing after them is: {0}"
    ),
    GapKind.REWRITTEN: Words("other values in {0}, though the outputs agree: {1}"),
    GapKind.OUTPUT_ORDER: Words("the outputs come in another order ({0})"),
    GapKind.BUDGET: Words("a budget of {0} left {1} untried; raise it"),
    GapKind.REFUSED: Words("the reference refused every other input"),
    GapKind.LIBRARY_TOKENIZER: Words(
        "{0} departs from the reference's tokenizer.json, which the candidate follows: {1}"
    ),
    GapKind.NARROW_INPUT: Words("this input has {0} (parity.probe tries other inputs)"),
    GapKind.NO_MASK: Words("no input is a mask, so {0}"),
    GapKind.WINDOW: Words("no input was long enough to pass {0}"),
    GapKind.UNCHOSEN: Words("this input has {0} of {1} never chosen"),
    GapKind.ONLY_RUN: Words("the weights were not compared: {0}"),
    GapKind.NEITHER_LOADS: Words("no {subject} loads, so only its files were compared: {0}"),
    GapKind.SAME_CODE: Words("not run, but equal on both sides, which share their code: {0}"),
    GapKind.SPARE: Words("not compared, as a port needs no copy of the {side}'s {0}"),
    GapKind.JUDGED_BY_RUNS: Words("only the {side} has {0}, which the runs have judged: {1}"),
    GapKind.UNUSED_WEIGHTS: Words("the {side}'s checkpoint also holds {0}, which it does not use"),
    GapKind.HARMLESS_SETTING: Words("the configs differ in {0}, to no effect on these two models"),
    GapKind.NO_SUCH_THING: Words("not compared, as only the {side} has {0}"),
    GapKind.IDLE_ACCEPT: Words("there was nothing to accept as {0}"),
}


def message(gap: Gap) -> str:
    return _filled(WORDS[gap.kind].message, gap)


def remedy(gap: Gap) -> str:
    return _filled(WORDS[gap.kind].remedy, gap)


def _filled(template: str, gap: Gap) -> str:
    other = _OTHER.get(gap.side, "other side")
    the_side = f"the {gap.side}" if gap.side in _OTHER else gap.side  # or a checkpoint's letter
    names = {"subject": gap.subject, "side": gap.side, "the_side": the_side, "other": other}
    return template.format(*gap.facts, **names)
