"""Which layers of the reference may do the work of each of the candidate's, by their weights."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..frameworks.protocol import Layer, Weight
from ..numerics.fingerprints import MODULUS, fingerprint
from ..numerics.tensors import Tensor
from .stacks import stacks
from .trace import Trace
from .twins import MAX_FUSED, Inventory, twins

# Weight norm's gain is a small extra beside its matrix.
SIZE_SLACK = 0.02
# A layer that holds more matrices than a two-way, two-level LSTM is a block, not one operation.
MAX_MATRICES = 8
# The least block may be a list of experts, which is never called.
BLOCKS_TRIED = 2
RECURRENT = ("lstm", "gru", "rnn")


@dataclass(frozen=True)
class Option:
    hosts: tuple[str, ...]  # the reference's layers, in the order in which they run
    part: bool = False  # the candidate's layer computes only some of the host's columns


@dataclass(frozen=True)
class Partners:
    options: tuple[Option, ...]
    twinned: bool  # by equal values, not only by size


def ancestors(path: str) -> Iterator[str]:
    """The layer itself, and each that holds it, up to the model."""
    while path:
        yield path
        path = path.rpartition(".")[0]
    yield ""


def size_of(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def is_matrix(weight: Weight) -> bool:
    return sum(length > 1 for length in weight.shape) > 1 and not weight.buffer


def _is_default(weight: Weight, print_: int) -> bool:
    ones = (fingerprint(Tensor.of(1.0), dtype) for dtype in ("float32", "bfloat16"))
    return print_ == 0 or any(print_ == one * size_of([weight]) % MODULUS for one in ones)


def _near(a: int, b: int) -> bool:
    return abs(a - b) <= SIZE_SLACK * max(a, b)


def _holders(names: Iterable[str]) -> list[str]:
    """The paths that hold all these weights, the innermost first."""
    first, *others = ([*ancestors(name)][1:] for name in names)
    return [path for path in first if all(path in each for each in others)]


def _sizes_beneath(inventory: Inventory) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for weight in (weight for weight in inventory.weights if not weight.buffer):
        sizes.update(dict.fromkeys(ancestors(weight.name), size_of([weight])))
    return sizes


class Partnering:
    def __init__(self, reference: Inventory, candidate: Inventory, trace: Trace) -> None:
        self.twins = twins(reference, candidate)
        self._times = {layer: calls[0].time for layer, calls in trace.calls.items() if calls}
        self._trace = trace
        self._weights = {weight.name: weight for weight in reference.weights}
        # A layer that is never called, as in a fused attention, is part of the one above it.
        self.held: dict[str, list[Weight]] = defaultdict(list)
        self._host: dict[str, str] = {}
        for layer in reference.layers:
            host = next((path for path in ancestors(layer.path) if path in self._times), None)
            for weight in layer.weights:
                if host is not None and weight.name in self._weights:
                    self._host[weight.name] = host
                    self.held[host].append(weight)
        self._core = {h: size_of(filter(is_matrix, ws)) for h, ws in self.held.items()}
        # One that holds a matrix, at any depth, does more than to apply a vector of its own.
        self._blocks = {a for host, core in self._core.items() if core for a in ancestors(host)}
        self._stacks = [
            stack for stack in stacks(reference, candidate) if not self.twins.keys() & stack.cand
        ]
        self._stacked = {name for stack in self._stacks for name in stack.cand}
        self._claimed = set().union(*self.twins.values(), *(stack.ref for stack in self._stacks))
        self._fingerprints = candidate.fingerprints
        # Of two tied weights, the candidate may have only one right.
        self._takers: dict[frozenset[str], list[str]] = defaultdict(list)
        for name, names in self.twins.items():
            self._takers[frozenset(names)].append(name)
        tied = {n for n, w in self._weights.items() if w.tied_to} | {
            w.tied_to for w in reference.weights
        }
        settled = self._claimed.difference(
            *(ns & tied for ns, by in self._takers.items() if len(by) < len(ns))
        )
        self._spare = [
            host
            for host in sorted(self.held, key=self._times.__getitem__)
            if not settled.issuperset(weight.name for weight in self._main(self.held[host]))
        ]
        # The candidate's blocks whose experts one side stacks, each with the reference's block.
        self.stacked_blocks = self._around_stacks(reference, candidate)
        self.by_layer = self._pair(candidate) | {
            block: Partners((Option((host,)),), False)
            for block, host in self.stacked_blocks.items()
        }

    def is_spare(self, host: str) -> bool:
        """Whether none of a reference layer's weights turned up in the candidate."""
        return host in self._spare

    def weights_differ(self, layer: Layer, host: str | None) -> bool:
        ours = {w.name for w in self.held.get(host or "", ())} if host is not None else set()
        theirs = [w.name for w in layer.weights if "float" in w.dtype]
        return not self._claimed.issuperset(ours) or not all(map(self._has_equal, theirs))

    def _has_equal(self, name: str) -> bool:
        return name in self.twins or name in self._stacked

    def _around_stacks(self, reference: Inventory, candidate: Inventory) -> dict[str, str]:
        """No layer on one side is one expert, so the least blocks with the same weights pair."""
        ours, theirs = map(_sizes_beneath, (reference, candidate))
        blocks: dict[str, str] = {}
        for stack in self._stacks:
            hosts = [each for each in _holders(stack.ref) if each and each in self._times]
            same = [
                (block, host)
                for block in filter(None, _holders(stack.cand))
                for host in hosts
                if theirs[block] == ours[host]
            ]
            blocks.update(reversed(same[:BLOCKS_TRIED]))
        return blocks

    @staticmethod
    def _main(weights: list[Weight]) -> list[Weight]:
        return list(filter(is_matrix, weights)) or weights

    def _pair(self, candidate: Inventory) -> dict[str, Partners]:
        paths = {layer.path for layer in candidate.layers}
        beneath: dict[str, list[Weight]] = defaultdict(list)
        for layer in candidate.layers:
            for path in filter(paths.__contains__, ancestors(layer.path)):
                beneath[path] += filter(is_matrix, layer.weights)
        found: dict[str, Partners] = {}
        done: set[str] = set()  # layers with a paired layer inside
        for layer in reversed(candidate.layers):
            own = [w for w in layer.weights if w.name in candidate.fingerprints]
            matrices = beneath[layer.path]
            stacked = any(weight.name in self._stacked for weight in matrices or own)
            if len(matrices) > MAX_MATRICES or not (matrices or own) or stacked:
                continue
            options, twinned = self._for_matrices(matrices) if matrices else self._for_vectors(own)
            recurrent = layer.kind in RECURRENT
            if options and (recurrent or layer.path not in done or any(map(is_matrix, own))):
                found[layer.path] = Partners(tuple(options), twinned)
                if not all(option.part for option in options):
                    done.update(ancestors(layer.path))
        return found

    def _hosts(self, weights: Iterable[Weight]) -> list[str]:
        names = (name for weight in weights for name in self.twins.get(weight.name, ()))
        hosts = {self._host[name] for name in names if name in self._host}
        return sorted(hosts, key=lambda host: (self._times[host], host))

    def _for_vectors(self, own: list[Weight]) -> tuple[list[Option], bool]:
        length = max(math.prod(weight.shape) for weight in own)

        def alike(host: str) -> bool:
            sizes = (math.prod(weight.shape) for weight in self.held[host])
            return host not in self._blocks and max(sizes) == length

        # A weight that is still at its default is equal to others by no merit of its own.
        telling = [w for w in own if not _is_default(w, self._fingerprints[w.name])]
        each = [[host for host in self._hosts([weight]) if alike(host)] for weight in telling]
        hosts = min(filter(None, each), key=len, default=None)
        fallback = dict.fromkeys(filter(alike, [*self._spare, *self._hosts(own)]))
        return [Option((host,)) for host in hosts or fallback], hosts is not None

    def _for_matrices(self, matrices: list[Weight]) -> tuple[list[Option], bool]:
        size = size_of(matrices)
        hosts = self._hosts(matrices)
        whole = [Option((host,)) for host in hosts if _near(self._core[host], size)]
        spare = [Option((host,)) for host in self._spare if _near(self._core[host], size)]
        if whole:  # or it was given the weights of another layer
            return [
                *dict.fromkeys(whole + spare * (len(self._takers_of(matrices)) > len(hosts)))
            ], True
        if len(hosts) > 1 and _near(sum(self._core[host] for host in hosts), size):
            return [Option(tuple(hosts))], True
        single = len(matrices) == 1
        if hosts and single:
            return [Option((h,), part=True) for h in hosts if self._is_fusion(h, size)], True
        if all(weight.name in self.twins for weight in matrices):
            return [], True
        options = spare
        if single:
            options += [Option((h,), part=True) for h in self._spare if self._is_fusion(h, size)]
            options += self._fusions(size)
        return options, False

    def _takers_of(self, matrices: list[Weight]) -> list[str]:
        """The candidate's weights that hold the same values as the first of these."""
        return self._takers.get(frozenset(self.twins.get(matrices[0].name, ())), [])

    def _is_fusion(self, host: str, size: int) -> bool:
        """Whether a host is one matrix, of which one of `size` could be a band."""
        one = sum(map(is_matrix, self.held[host])) == 1
        return one and size < self._core[host] <= 4 * MAX_FUSED * size

    def _fusions(self, size: int) -> Iterator[Option]:
        """Runs of unpaired hosts that read the same input, and add up to `size`."""
        by_input: dict[object, list[str]] = defaultdict(list)
        for host in self._spare:
            by_input[self._trace.calls[host][0].main("in")].append(host)
        for value, hosts in by_input.items():
            for start in range(len(hosts) if value else 0):
                for stop in range(start + 2, min(start + MAX_FUSED, len(hosts)) + 1):
                    if sum(self._core[host] for host in hosts[start:stop]) == size:
                        yield Option(tuple(hosts[start:stop]))
