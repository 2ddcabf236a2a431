"""Which modules of the reference may do the work of each of the candidate's, by their weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..core.fingerprints import MODULUS, fingerprint
from ..core.modules import RECURRENT, Inventory, Layer, Weight, ancestors, is_matrix, size_of
from ..core.names import named_by
from ..core.tensors import Tensor
from ..core.thresholds import SIZE_SLACK
from ..core.trace import Trace
from .equal_weights import MAX_FUSED, equal_weights, stacks
from .rules import Rules, expanded, spelling_of

# A layer that holds more matrices than a two-way, two-level LSTM is a block, not one operation.
MAX_MATRICES = 8
# The least block may be a list of experts, which is never called.
BLOCKS_TRIED = 2


@dataclass(frozen=True)
class Option:
    modules: tuple[str, ...]  # the reference's layers, in the order in which they run
    part: bool = False  # the candidate's layer computes only some of the module's columns


@dataclass(frozen=True)
class Counterparts:
    options: tuple[Option, ...]
    by_value: bool  # by equal values, not only by size


def is_default(weight: Weight, print_: int) -> bool:
    ones = (fingerprint(Tensor.of(1.0), dtype) for dtype in ("float32", "bfloat16"))
    return print_ == 0 or any(print_ == one * weight.size % MODULUS for one in ones)


def _near(a: int, b: int) -> bool:
    return abs(a - b) <= SIZE_SLACK * max(a, b)


def _holders(names: Iterable[str]) -> list[str]:
    """The paths that hold all these weights, the innermost first."""
    first, *others = ([*ancestors(name)][1:] for name in names)
    return [path for path in first if all(path in each for each in others)]


def _sizes_beneath(inventory: Inventory) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for weight in (weight for weight in inventory.weights if not weight.buffer):
        sizes.update(dict.fromkeys(ancestors(weight.name), weight.size))
    return sizes


def _modules_named(model: Inventory, name: str, label: str, glob: bool = False) -> set[str]:
    """A module by its own name, or by that of one of its weights."""
    holders = {w.name: layer.path for layer in model.layers for w in layer.weights}
    holders |= {path: path for path in model.by_path}
    found = {path for known, path in holders.items() if glob and named_by(known, [name])}
    return found or {holders[spelling_of(name, holders, f"the {label} has no layer or weight")]}


class ModuleMap:
    def __init__(
        self, reference: Inventory, candidate: Inventory, trace: Trace, rules: Rules | None = None
    ) -> None:
        self.ref, self.cand = reference, candidate
        self.equals = equal_weights(reference, candidate)
        self._times = {layer: calls[0].time for layer, calls in trace.calls.items() if calls}
        self._trace = trace
        self._weights = {weight.name: weight for weight in reference.weights}
        # A layer that is never called, as in a fused attention, is part of the one above it.
        self.held: dict[str, list[Weight]] = defaultdict(list)
        self._module_of: dict[str, str] = {}
        for layer in reference.layers:
            module = next((path for path in ancestors(layer.path) if path in self._times), None)
            for weight in layer.weights:
                if module is not None and weight.name in self._weights:
                    self._module_of[weight.name] = module
                    self.held[module].append(weight)
        self._core = {h: size_of(filter(is_matrix, ws)) for h, ws in self.held.items()}
        # One that holds a matrix, at any depth, does more than to apply a vector of its own.
        self._blocks = {a for module, core in self._core.items() if core for a in ancestors(module)}
        self._stacks = [
            stack for stack in stacks(reference, candidate) if not self.equals.keys() & stack.cand
        ]
        self._stacked = {name for stack in self._stacks for name in stack.cand}
        self._claimed = set().union(*self.equals.values(), *(stack.ref for stack in self._stacks))
        self._fingerprints = candidate.fingerprints
        # Of two tied weights, the candidate may have only one right.
        self._takers: dict[frozenset[str], list[str]] = defaultdict(list)
        for name, names in self.equals.items():
            self._takers[frozenset(names)].append(name)
        tied = {n for n, w in self._weights.items() if w.tied_to} | {
            w.tied_to for w in reference.weights
        }
        settled = self._claimed.difference(
            *(ns & tied for ns, by in self._takers.items() if len(by) < len(ns))
        )
        self._unmatched = [
            module
            for module in sorted(self.held, key=self._times.__getitem__)
            if not settled.issuperset(weight.name for weight in self._main(self.held[module]))
        ]
        # The candidate's blocks whose experts one side stacks, each with the reference's block.
        self.stacked_blocks = self._around_stacks(reference, candidate)
        self.by_layer = self._pair(candidate) | {
            block: Counterparts((Option((module,)),), False)
            for block, module in self.stacked_blocks.items()
        }
        self.dropped: set[str] = set()  # the reference's modules that the rules say nothing needs
        self._apply(rules)

    def _apply(self, rules: Rules | None) -> None:
        """What the user states comes before any evidence. A rule's function is not needed here."""
        stated: dict[str, set[str]] = defaultdict(set)
        for name, sources, function in expanded(rules, (w.name for w in self.cand.weights)):
            if name is None:
                self.dropped.update(
                    m for g in sources for m in _modules_named(self.ref, g, "reference", True)
                )
                continue
            for layer in _modules_named(self.cand, name, "candidate", not (sources or function)):
                paths = (
                    path for each in sources for path in _modules_named(self.ref, each, "reference")
                )
                ran = (
                    next((a for a in ancestors(path) if a in self._times), None) for path in paths
                )
                stated[layer].update(module for module in ran if module is not None)
        for layer, modules in stated.items():
            ordered = tuple(sorted(modules, key=self._times.__getitem__))
            size = size_of(filter(is_matrix, self.cand.by_path[layer].weights))
            part = (
                len(ordered) == 1 and ordered[0] in self.held and self._is_fusion(ordered[0], size)
            )
            self.by_layer[layer] = Counterparts((Option(ordered, part),) * bool(ordered), False)

    def holder(self, layer: str) -> str | None:
        """The reference's module that has the weights of this one of the candidate, if only one."""
        found = self.by_layer.get(layer)
        sure = found and found.by_value and len(found.options) == 1
        return found.options[0].modules[0] if found and sure else None

    def holding(self, layer: str) -> list[str]:
        """The reference's modules with a matrix that equals one of this layer of the candidate."""
        return self._modules_with(filter(is_matrix, self.cand.by_path[layer].weights))

    def is_unmatched(self, module: str) -> bool:
        """Whether none of a reference layer's weights turned up in the candidate."""
        return module in self._unmatched

    def weights_differ(self, layer: Layer, module: str | None) -> bool:
        ref = {w.name for w in self.held.get(module or "", ())} if module is not None else set()
        cand = [w.name for w in layer.weights if "float" in w.dtype]
        return not self._claimed.issuperset(ref) or not all(map(self._has_equal, cand))

    def _has_equal(self, name: str) -> bool:
        return name in self.equals or name in self._stacked

    def _around_stacks(self, reference: Inventory, candidate: Inventory) -> dict[str, str]:
        """No layer on one side is one expert, so the least blocks with the same weights pair."""
        ref, cand = map(_sizes_beneath, (reference, candidate))
        blocks: dict[str, str] = {}
        for stack in self._stacks:
            modules = [each for each in _holders(stack.ref) if each and each in self._times]
            same = [
                (block, module)
                for block in filter(None, _holders(stack.cand))
                for module in modules
                if cand[block] == ref[module]
            ]
            blocks.update(reversed(same[:BLOCKS_TRIED]))
        return blocks

    @staticmethod
    def _main(weights: list[Weight]) -> list[Weight]:
        return list(filter(is_matrix, weights)) or weights

    def _pair(self, candidate: Inventory) -> dict[str, Counterparts]:
        paths = {layer.path for layer in candidate.layers}
        beneath: dict[str, list[Weight]] = defaultdict(list)
        for layer in candidate.layers:
            for path in filter(paths.__contains__, ancestors(layer.path)):
                beneath[path] += filter(is_matrix, layer.weights)
        found: dict[str, Counterparts] = {}
        done: set[str] = set()  # layers with a paired layer inside
        for layer in reversed(candidate.layers):
            own = [w for w in layer.weights if w.name in candidate.fingerprints]
            matrices = beneath[layer.path]
            stacked = any(weight.name in self._stacked for weight in matrices or own)
            if len(matrices) > MAX_MATRICES or not (matrices or own) or stacked:
                continue
            options, by_value = self._for_matrices(matrices) if matrices else self._for_vectors(own)
            recurrent = layer.kind in RECURRENT
            if options and (recurrent or layer.path not in done or any(map(is_matrix, own))):
                found[layer.path] = Counterparts(tuple(options), by_value)
                if not all(option.part for option in options):
                    done.update(ancestors(layer.path))
        return found

    def _modules_with(self, weights: Iterable[Weight]) -> list[str]:
        names = (name for weight in weights for name in self.equals.get(weight.name, ()))
        modules = {self._module_of[name] for name in names if name in self._module_of}
        return sorted(modules, key=lambda module: (self._times[module], module))

    def _for_vectors(self, own: list[Weight]) -> tuple[list[Option], bool]:
        length = max(weight.size for weight in own)

        def alike(module: str) -> bool:
            sizes = (weight.size for weight in self.held[module])
            return module not in self._blocks and max(sizes) == length

        # A weight that is still at its default is equal to others by no merit of its own.
        telling = [w for w in own if not is_default(w, self._fingerprints[w.name])]
        each = [
            [module for module in self._modules_with([weight]) if alike(module)]
            for weight in telling
        ]
        modules = min(filter(None, each), key=len, default=None)
        fallback = dict.fromkeys(filter(alike, [*self._unmatched, *self._modules_with(own)]))
        return [Option((module,)) for module in modules or fallback], modules is not None

    def _for_matrices(self, matrices: list[Weight]) -> tuple[list[Option], bool]:
        size = size_of(matrices)
        modules = self._modules_with(matrices)
        whole = [Option((module,)) for module in modules if _near(self._core[module], size)]
        unmatched = [
            Option((module,)) for module in self._unmatched if _near(self._core[module], size)
        ]
        if whole:  # or it was given the weights of another layer
            return [
                *dict.fromkeys(whole + unmatched * (len(self._takers_of(matrices)) > len(modules)))
            ], True
        if len(modules) > 1 and _near(sum(self._core[module] for module in modules), size):
            return [Option(tuple(modules))], True
        single = len(matrices) == 1
        if modules and single:
            return [Option((h,), part=True) for h in modules if self._is_fusion(h, size)], True
        if all(weight.name in self.equals for weight in matrices):
            return [], True
        options = unmatched
        if single:
            options += [
                Option((h,), part=True) for h in self._unmatched if self._is_fusion(h, size)
            ]
            options += self._fusions(size)
        return options, False

    def _takers_of(self, matrices: list[Weight]) -> list[str]:
        """The candidate's weights that hold the same values as the first of these."""
        return self._takers.get(frozenset(self.equals.get(matrices[0].name, ())), [])

    def _is_fusion(self, module: str, size: int) -> bool:
        """Whether a module is one matrix, of which one of `size` could be a band."""
        one = sum(map(is_matrix, self.held[module])) == 1
        return one and size < self._core[module] <= 4 * MAX_FUSED * size

    def _fusions(self, size: int) -> Iterator[Option]:
        """Runs of unpaired modules that read the same input, and add up to `size`."""
        by_input: dict[object, list[str]] = defaultdict(list)
        for module in self._unmatched:
            by_input[self._trace.calls[module][0].main("in")].append(module)
        for value, modules in by_input.items():
            for start in range(len(modules) if value else 0):
                for stop in range(start + 2, min(start + MAX_FUSED, len(modules)) + 1):
                    if sum(self._core[module] for module in modules[start:stop]) == size:
                        yield Option(tuple(modules[start:stop]))
