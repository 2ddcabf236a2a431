"""What the names of weights say: which are the same name, and which are alike."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache

from .modules import ancestors

# Left in names by DataParallel, torch.compile, FSDP, activation checkpointing and PEFT.
_WRAPPERS = {
    "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer",
}  # fmt: skip
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_WEIGHT_NORM = re.compile(r"(?<![^.])parametrizations\.(\w+)\.original([01])$")
# These name a kind of layer or weight, so they say nothing about which one it is.
_GENERIC = {
    "layer", "layers", "linear", "dense", "fc", "proj", "projection", "conv", "convs",
    "convolution", "convolutions", "norm", "normalization", "bn", "ln", "batch", "block",
    "blocks", "cell", "weight", "kernel", "bias", "to", "model", "module", "net", "sequential",
}  # fmt: skip
_SYNONYMS = {
    "wq": "query", "wk": "key", "wv": "value", "wo": "output", "reverse": "backward",
    "mu": "mean", "downsample": "shortcut", "skip": "shortcut", "residual": "shortcut",
    "actor": "policy", "critic": "value", "src": "source", "tgt": "target",
}  # fmt: skip
# Each name is weighed against many others.
_remembered = lru_cache(maxsize=1 << 18)


@_remembered
def normal(name: str) -> str:
    """The name without wrappers, and in one spelling where loaders have two."""
    name = _WEIGHT_NORM.sub(lambda found: f"{found[1]}_{'gv'[int(found[2])]}", name)
    *path, leaf = re.split(r"[./]", name)
    return ".".join(
        [*(part for part in path if part not in _WRAPPERS), _OLD_LEAVES.get(leaf, leaf)]
    )


def layer_of(name: str) -> str:
    """The layer that holds a weight; a weight at the top is its own layer."""
    name = re.sub(r"\.parametrizations\.\w+(?=\.original\d*$)", "", name)
    return name[: max(name.rfind("."), name.rfind("/"), 0)] or name


def named_by(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the name, or a layer above it."""
    return any(
        name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}[./]*")
        for glob in globs
    )


def parts_of(names: Iterable[str], among: Iterable[str]) -> dict[str, list[str]]:
    """By the outermost layer that holds no other weight, with N for the number of a block."""
    chosen = set(names)
    mixed = (
        {path for name in among if name not in chosen for path in ancestors(name)} if chosen else ()
    )
    parts: dict[str, list[str]] = defaultdict(list)
    for name in sorted(chosen):
        outermost = [path for path in ancestors(name) if path not in mixed][-1:] or [name]
        steps = outermost[0].split(".")
        parts[".".join("N" if step.isdigit() else step for step in steps)].append(name)
    return parts


def same_names(
    left: Mapping[str, tuple[int, ...]], right: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Pairs the names of two tables of shapes, seeing through wrappers and old spellings."""
    pairs = {name: name for name in left if name in right}
    rest_left = _by_normal(name for name in left if name not in pairs)
    rest_right = _by_normal(name for name in right if name not in pairs)
    for name in rest_left.keys() & rest_right.keys():
        pairs[rest_left.pop(name)] = rest_right.pop(name)

    suffixes = defaultdict(list)
    for name, given in rest_right.items():
        for prefix, suffix in _cuts(name):
            suffixes[suffix, right[given]].append(prefix)
    votes = Counter(
        (prefix, other)
        for name, given in rest_left.items()
        for prefix, suffix in _cuts(name)
        for other in suffixes.get((suffix, left[given]), ())
        # Two layers are not the same because each has a "weight".
        if "." in suffix or not (prefix and other)
    )
    # A wrapper's prefix accounts for most of a model, and no other prefix does as well.
    ranked = sorted(votes, key=lambda cut: (-votes[cut], len(cut[0] + cut[1])))
    if ranked and 2 * votes[ranked[0]] >= min(len(left), len(right)):
        these, those = best = ranked[0]
        tied = (cut for cut in ranked[1:] if votes[cut] == votes[best])
        if all(a.startswith(these) and b == those + a[len(these) :] for a, b in tied):
            for name, given in rest_left.items():
                if name.startswith(these) and (
                    counterpart := rest_right.get(those + name[len(these) :])
                ):
                    pairs[given] = counterpart
    return pairs


def _by_normal(names: Iterable[str]) -> dict[str, str]:
    groups = defaultdict(list)
    for name in names:
        groups[normal(name)].append(name)
    return {name: group[0] for name, group in groups.items() if len(group) == 1}


def _cuts(name: str) -> Iterable[tuple[str, str]]:
    parts = name.split(".")
    for count in range(len(parts)):
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
        if parts[count].isdigit():  # an index belongs to the model, not to a wrapper
            break


@_remembered
def words(name: str) -> frozenset[str]:
    """The words of a name that could tell its layer from another of the same kind."""
    name = re.sub(r"(?<=\d)[dD](?![a-z])", "", name)  # conv1d
    found = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return frozenset(_SYNONYMS.get(word, word) for word in found if word not in _GENERIC)


@_remembered
def numbers(name: str) -> tuple[int, ...]:
    return tuple(int(digits) for digits in re.findall(r"\d{1,9}", name))


def pattern(name: str) -> str:
    """The name that this weight has in every layer."""
    return re.sub(r"\d+", "#", name)


def families(names: Iterable[str]) -> Iterator[list[tuple[str, ...]]]:
    """The sets of names that differ in one number, grouped by what comes before that number."""
    by_prefix: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        for number in re.finditer(r"\d+", name):
            by_prefix[name[: number.start()]][name[number.end() :]].append(name)
    for kinds in by_prefix.values():
        yield [tuple(family) for family in kinds.values() if len(family) > 1]


def spelling(name: str, count: int) -> tuple[frozenset[str], list[str]]:
    """The words of a fused tensor's name that list its blocks, and the word for each block."""
    own = re.split(r"[./]", layer_of(name))[-1]
    listed = [word for part in own.split("_") for word in sorted(words(part))]
    for word in words(name):
        if found := re.fullmatch(f"w?([qkv]{{{count}}})", word):
            return frozenset([word]), list(found[1])
    if len(listed) == count:  # gate_up_proj, query_key_value
        return frozenset(listed), listed
    return frozenset(), list("qkv" if count == 3 else "")  # as in c_attn and in_proj_weight


def affinity(left: Iterable[str], right: frozenset[str]) -> int:
    """Two points for each shared word, and one for each that is short for a word of the other."""
    return sum(
        2 if word in right else any(_abbreviates(word, other) for other in right) for word in left
    )


def _abbreviates(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    letters = iter(long)
    return long.startswith(short) or (  # q and query; attn and attention
        len(short) > 2 and short[0] == long[0] and all(letter in letters for letter in short)
    )
