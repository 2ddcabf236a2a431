"""Each kind of gap: its name, what was not judged, and how to close it."""

from __future__ import annotations

import enum


class GapKind(str, enum.Enum):
    """A new kind keeps a check from passing, unless `policy.py` lists it as a lesser one.

    Its sentence and its remedy are templates. They may use `{subject}`, `{side}`, the `{other}`
    side, and the gap's facts by number.
    """

    _value_: str
    sentence: str
    remedy: str

    def __new__(cls, name: str, *words: str) -> GapKind:
        kind = str.__new__(cls, name)
        kind._value_ = name
        return kind

    def __init__(self, name: str, sentence: str = "", remedy: str = "") -> None:
        self.sentence, self.remedy = sentence, remedy

    def __str__(self) -> str:
        return self._value_

    # Weights
    UNLOADED = (
        "unloaded",
        "the {side}'s checkpoint has no values for {0}, which its loader left at random",
        "mend the names in the checkpoint, or load it as the class that it was saved from",
    )
    HEAD = (
        "head",
        "the {side}'s config names no class, so its checkpoint's {0} went unused",
        "name the class, as in --{side}-option 'architectures=[\"CLASS\"]'",
    )
    UNREACHED = (
        "unreached",
        "no run reached the {side}'s {subject}, and the two sides do not share its code",
        "give inputs that reach it, such as a picture's, in --inputs FILE or inputs=",
    )
    LONE_WEIGHT = (
        "lone-weight",
        "only the {side} has {0}, and no run has read all of that",
        "port it to the {other}, or give inputs that reach it",
    )
    OTHER_VALUES = (
        "other-values",
        "no run has judged {0}, with no equal in the reference",
        "convert it again, or see how it differs with `parity diff` or `parity.weights`",
    )
    TABLE = (
        "table",
        "the {side}'s {subject} has most of the values of the {other}'s {0}, but not all",
        "compute it as the {other} does, in the rows that only a long input reads too",
    )
    UNCOMPARED = (
        "uncompared",
        "a run reads only a part of the {side}'s {0}, and the weights were not compared: {1}",
        "name the model itself, or compare the checkpoints with `parity diff`",
    )
    ROUNDING = (
        "rounding",
        "{0} cannot be quantised again to the same values, as with an importance matrix, so a "
        "change about as small as their rounding would not show",
        "check the file in 16 or 32 bits that this one was made from",
    )
    NO_ROUNDING = (
        "no-rounding",
        "no weight of the reference rounds to {0}",
        "quantise it again from this reference",
    )
    RANGE = (
        "range",
        "at {subject}, on an input that was made up, {0}",
        "give inputs like those that it was calibrated on, in --inputs FILE or inputs=",
    )
    PLACEHOLDERS = (
        "placeholders",
        "both sides have empty placeholders for {0}, such as {1}",
        "gather the shards into one checkpoint first, as DeepSpeed's zero_to_fp32.py does",
    )
    UNREAD = (
        "unread",
        "{subject!r} was not compared: {0}",
        "convert it to a format that can be read, or leave it out with --ignore or ignore=",
    )
    # Inputs and outputs
    INPUT = (
        "input",
        "the {side} takes no {subject}, so {0} was not tried",
        "give the {side} that input",
    )
    UNTRIED = (
        "untried",
        "no run was given the optional input {subject}, and the two sides' code differs",
        "give it with the other inputs, in --inputs FILE or inputs=",
    )
    CACHE = (
        "cache",
        "the {side}'s cache was never used, as no output is known to fill {0}",
        "name each output of the cache as its input, with `present` in the place of `past`",
    )
    OUTPUT = (
        "output",
        "only the {side} gives {subject}, so it was not compared",
        "have the {other} return it too, under that name",
    )
    OPAQUE_OUTPUT = (
        "opaque-output",
        "the {side}'s output {subject} is a {0}, which cannot be compared",
        "return its tensors, numbers or text",
    )
    BLANK = (
        "blank",
        "no output holds anything but zeros or infinities",
        "check that the weights are loaded, or give other inputs",
    )
    NOISE = (
        "noise",
        "its noise is so large that the limit is {0}",
        "give inputs like the model's real ones, or a limit of your own",
    )
    # Settings, files and code
    SETTING = (
        "setting",
        "the configs differ in {subject} ({0} against {1}), and nothing shows that to be harmless",
        "give both sides one value",
    )
    FILE = (
        "file",
        "the two sides differ in {0}{1}, and nothing shows that to be harmless",
        "ship the same on both sides",
    )
    LONE_FILE = ("lone-file", "only {the_side} has {0}", "ship that with the {other} too")
    BROKEN = (
        "broken",
        "the {side}'s {subject} does not load, so it was not compared: {0}",
        "mend its files, or install what it needs",
    )
    OPERATORS = (
        "operators",
        "the graphs have other operators or wiring: {0}",
        "run both with `parity check`, which tells whether they compute the same",
    )
    BRANCH = (
        "branch",
        "the {side}'s {subject} chooses between branches, and a run takes only one",
        "export the model with no branch, or check an input for each and then accept this",
    )
    GRAPH = (
        "graph",
        "the {side} also ships {subject}, which was not run: {0}",
        "name that file, and compare it with its part of the model",
    )
    # What no run reached
    UNREACHED_VALUES = (
        "unreached-values",
        "the weights of {0} differ where these inputs do not reach; see parity.weights",
        "compare them with parity.weights",
    )
    PARTLY_RUN = (
        "partly-run",
        "judged only {0} of the parameters: {1}",
        "give inputs that reach the rest",
    )
    LENGTH = (
        "length",
        "no input was long enough to pass {subject}={0}{1}",
        "give a longer input, or set it lower on both sides for the check",
    )
    EXPERTS = (
        "experts",
        "no run chose every expert in the {side}'s {0}, which has no equal on the other side",
        "give a longer and more varied input",
    )
    DECODING = (
        "decoding",
        "decoding was not checked, as {0}",
        "compare it with parity.decode and steps of your own",
    )
    GENERATING = (
        "generating",
        "generating ({subject}) was not compared: {0}",
        "have its generate take the options of transformers', and return the scores",
    )
    MEMORY = (
        "memory",
        "memory ran out at {0}, so nothing larger was tried",
        "free some, or start from a smaller input",
    )
    LAYERS = (
        "layers",
        "only the first {0} of {1} blocks were loaded",
        "check the whole model, without --layers",
    )
    RECORDING = (
        "recording",
        "the recording of the reference lacks {0}",
        "renew it with --parity-record, or run the reference itself with --parity-live",
    )
    # A finding that the user has accepted
    DIFFERENCE = ("difference", "{0}")
    # A pass that is weaker than usual
    HALF_PRECISION = ("half-precision", "a fault below {subject} noise is unseen{0}")
    NOT_UPCAST = ("not-upcast", "the limit is a coarser one, as the {side} cannot be upcast")
    NOT_RERUN = ("not-rerun", "the limit is a coarser one, as a side cannot be rerun")
    UNMEASURED = (
        "unmeasured",
        "the limit is derived from the dtype, as the noise could not be measured",
    )
    UNMEASURED_INSIDE = (
        "unmeasured-inside",
        "the limit is coarse where no noise was measured: {0}",
    )
    SMALL_SLICES = (
        "small-slices",
        "{0} of axis {1}, {2} times smaller than the whole, differ by {3} relative; compare them "
        "apart",
    )
    NOTHING_INSIDE = ("nothing-inside", "nothing inside could be judged{0}")
    PARTLY_INSIDE = ("partly-inside", "judged only {0} of the parameters: {1}")
    UNLIKE_INSIDE = (
        "unlike-inside",
        "these are unlike the reference's, though nothing after them is: {0}",
    )
    REWRITTEN = ("rewritten", "other values in {0}, though what they compute agrees: {1}")
    OUTPUT_ORDER = ("output-order", "the outputs come in another order ({0})")
    IGNORED = ("ignored", "left out as asked: {0}")
    ONLY_ENCODER = (
        "only-encoder",
        "only the {side}'s encoder was compared, as the {other} is no more than that",
    )
    BUDGET = ("budget", "a budget of {0} left {1} untried; raise it")
    REFUSED = ("refused", "the reference refused every other input")
    LIBRARY_TOKENIZER = (
        "library-tokenizer",
        "{0} departs from the reference's tokenizer.json, which the candidate follows: {1}",
    )
    STORED_TOKENIZER = (
        "stored-tokenizer",
        "a program that reads the candidate's tokenizer.json as it stands, which {0} does not, "
        "gets other results: {1}",
    )
    # What cannot hide a difference, or is for `probe` to try
    NARROW_INPUT = ("narrow-input", "this input has {0} (parity.probe tries other inputs)")
    NO_MASK = ("no-mask", "no input is a mask, so {0}")
    WINDOW = ("window", "no input was long enough to pass {0}")
    UNCHOSEN = ("unchosen", "this input has {0} of {1} never chosen")
    ONLY_RUN = ("only-run", "the weights were not compared: {0}")
    NEITHER_LOADS = ("neither-loads", "no {subject} loads, so only its files were compared: {0}")
    SAME_CODE = ("same-code", "not run, but equal on both sides, which share their code: {0}")
    SPARE = ("spare", "not compared, as a port needs no copy of the {side}'s {0}")
    JUDGED_BY_RUNS = ("judged-by-runs", "only the {side} has {0}, which the runs have judged: {1}")
    UNUSED_WEIGHTS = (
        "unused-weights",
        "the {side}'s checkpoint also holds {0}, which it does not use",
    )
    HARMLESS_SETTING = (
        "harmless-setting",
        "the configs differ in {0}, to no effect on these two models",
    )
    NO_SUCH_THING = ("no-such-thing", "not compared, as only the {side} has {0}")
    IDLE_IGNORE = ("idle-ignore", "there was no output, weight or file to ignore as {0}")
    IDLE_ACCEPT = ("idle-accept", "there was nothing to accept as {0}")
