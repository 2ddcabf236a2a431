"""What the names of weights say: which are the same name, and which are alike."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from .modules import ancestors

# Left in names by DataParallel, torch.compile, FSDP, activation checkpointing and PEFT.
_WRAPPERS = {
    "module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer",
}  # fmt: skip
_OLD_LEAVES = {"gamma": "weight", "beta": "bias"}
_WEIGHT_NORM = re.compile(r"(?<![^.])parametrizations\.(\w+)\.original([01])$")
_WEIGHT_NORM_PARTS = {"0": "g", "1": "v"}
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
    name = _WEIGHT_NORM.sub(lambda match: f"{match[1]}_{_WEIGHT_NORM_PARTS[match[2]]}", name)
    *path, leaf = re.split(r"[./]", name)
    unwrapped = [part for part in path if part not in _WRAPPERS]
    return ".".join([*unwrapped, _OLD_LEAVES.get(leaf, leaf)])


def layer_of(name: str) -> str:
    """The layer that holds a weight; a weight at the top is its own layer."""
    name = re.sub(r"\.parametrizations\.\w+(?=\.original\d*$)", "", name)
    last_separator = max(name.rfind("."), name.rfind("/"))
    return name[:last_separator] if last_separator > 0 else name


def are_namesakes(name: str, other: str) -> bool:
    """They are equal but for a prefix, as where one model holds the other."""
    return name == other or name.endswith(f".{other}") or other.endswith(f".{name}")


def named_by(name: str, globs: Iterable[str]) -> bool:
    """Whether a glob matches the name, or a layer above it."""
    return any(
        name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}[./]*")
        for glob in globs
    )


def parts_of(names: Iterable[str], among: Iterable[str]) -> dict[str, list[str]]:
    """By the outermost layer that holds no other weight, with N for the number of a block."""
    chosen = set(names)
    parts: dict[str, list[str]] = defaultdict(list)
    if not chosen:
        return parts
    holding_others: set[str] = set()
    for name in among:
        if name not in chosen:
            holding_others.update(ancestors(name))
    for name in sorted(chosen):
        layers = [path for path in ancestors(name) if path not in holding_others]
        outermost = layers[-1] if layers else name
        parts[with_n_for_numbers(outermost)].append(name)
    return parts


def with_n_for_numbers(path: str) -> str:
    return ".".join("N" if step.isdigit() else step for step in path.split("."))


def same_names(
    left: Mapping[str, tuple[int, ...]], right: Mapping[str, tuple[int, ...]]
) -> dict[str, str]:
    """Pairs the names of two tables of shapes, seeing through wrappers and old spellings."""
    pairs = {name: name for name in left if name in right}
    rest_left = _by_normal(name for name in left if name not in pairs)
    rest_right = _by_normal(name for name in right if name not in pairs)
    for name in list(rest_left):
        if name in rest_right:
            pairs[rest_left.pop(name)] = rest_right.pop(name)

    votes = _votes(_shapes(rest_left, left), _shapes(rest_right, right))
    if prefixes := _wrapper_prefixes(votes, weights=min(len(left), len(right))):
        pairs.update(_paired_behind(prefixes, rest_left, rest_right))
    return pairs


class _Prefixes(NamedTuple):
    """What each side puts before the names that both share, such as "model." and nothing."""

    left: str
    right: str

    def renamed(self, name: str) -> str | None:
        """A name of the left side as the right would have it, if it has the prefix."""
        return self.right + name[len(self.left) :] if name.startswith(self.left) else None


def _paired_behind(
    prefixes: _Prefixes, left: Mapping[str, str], right: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Both tables have the given names by their normal forms."""
    for name, given in left.items():
        renamed = prefixes.renamed(name)
        if renamed is not None and (counterpart := right.get(renamed)):
            yield given, counterpart


def _shapes(
    by_normal: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, tuple[int, ...]]:
    return {name: shapes[given] for name, given in by_normal.items()}


def _votes(
    left: Mapping[str, tuple[int, ...]], right: Mapping[str, tuple[int, ...]]
) -> Counter[_Prefixes]:
    """For each pair of prefixes, how many weights have the same name behind them, and one shape."""
    right_prefixes = defaultdict(list)
    for name, shape in right.items():
        for prefix, suffix in _cuts(name):
            right_prefixes[suffix, shape].append(prefix)
    votes: Counter[_Prefixes] = Counter()
    for name, shape in left.items():
        for prefix, suffix in _cuts(name):
            for right_prefix in right_prefixes.get((suffix, shape), ()):
                # Two layers are not the same because each has a "weight".
                if "." in suffix or not (prefix and right_prefix):
                    votes[_Prefixes(prefix, right_prefix)] += 1
    return votes


def _wrapper_prefixes(votes: Counter[_Prefixes], weights: int) -> _Prefixes | None:
    """A wrapper's prefix accounts for most of a model, and no other prefix does as well."""
    most = max(votes.values(), default=0)
    if not most or 2 * most < weights:
        return None
    tied = [prefixes for prefixes, count in votes.items() if count == most]
    shortest = min(tied, key=lambda prefixes: len(prefixes.left + prefixes.right))
    # A longer pair that renames in the same way is no rival.
    is_unrivalled = all(shortest.renamed(other.left) == other.right for other in tied)
    return shortest if is_unrivalled else None


def _by_normal(names: Iterable[str]) -> dict[str, str]:
    """Each name by its normal form, unless another has that too."""
    groups = defaultdict(list)
    for name in names:
        groups[normal(name)].append(name)
    return {name: group[0] for name, group in groups.items() if len(group) == 1}


def _cuts(name: str) -> Iterable[tuple[str, str]]:
    """Each way to split the name into a wrapper's prefix and the rest."""
    parts = name.split(".")
    for count in range(len(parts)):
        yield "".join(f"{part}." for part in parts[:count]), ".".join(parts[count:])
        if parts[count].isdigit():  # an index belongs to the model, not to a wrapper
            break


@_remembered
def words(name: str) -> frozenset[str]:
    """The words of a name that could tell its layer from another of the same kind."""
    name = re.sub(r"(?<=\d)[dD](?![a-z])", "", name)  # conv1d
    lowered = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))
    return frozenset(_SYNONYMS.get(word, word) for word in lowered if word not in _GENERIC)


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
    for word in words(name):
        if letters := re.fullmatch(f"w?([qkv]{{{count}}})", word):  # qkv_proj, wkv
            return frozenset([word]), list(letters[1])
    layer = re.split(r"[./]", layer_of(name))[-1]
    listed = [word for part in layer.split("_") for word in sorted(words(part))]
    if len(listed) == count:  # gate_up_proj, query_key_value
        return frozenset(listed), listed
    if count == 3:  # c_attn, in_proj_weight
        return frozenset(), ["q", "k", "v"]
    return frozenset(), []


def affinity(left: Iterable[str], right: frozenset[str]) -> int:
    """Two points for each shared word, and one for each that is short for a word of the other."""
    points = 0
    for word in left:
        if word in right:
            points += 2
        elif any(_abbreviates(word, other) for other in right):
            points += 1
    return points


def _abbreviates(first: str, second: str) -> bool:
    short, long = sorted((first, second), key=len)
    if long.startswith(short):  # q and query
        return True
    if len(short) <= 2 or short[0] != long[0]:
        return False
    letters_left = iter(long)  # attn and attention: its letters come in that order
    return all(letter in letters_left for letter in short)
