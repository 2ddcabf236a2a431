"""Which modules of the reference may do the work of each of the candidate's, by their weights."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...core.fingerprints import MODULUS, fingerprint
from ...core.modules import RECURRENT, Inventory, Layer, Weight, ancestors, is_matrix, size_of
from ...core.names import named_by
from ...core.tensors import Tensor
from ...core.thresholds import SIZE_SLACK
from ...core.trace import Trace
from ..rules import Rules, expanded, spelling_of
from .equal_weights import MAX_FUSED, equal_weights, stacks

# A layer that holds more matrices than a two-way, two-level LSTM is a block, not one operation.
MAX_MATRICES = 8
# The least block may be a list of experts, which is never called.
BLOCKS_TRIED = 2


@dataclass(frozen=True)
class ModuleOption:
    modules: tuple[str, ...]  # the reference's layers, in the order in which they run
    part: bool = False  # the candidate's layer computes only some of the module's columns


@dataclass(frozen=True)
class Counterparts:
    options: tuple[ModuleOption, ...]
    by_value: bool  # by equal values, not only by size


def is_default(weight: Weight, print_: int) -> bool:
    """Whether a weight with this fingerprint is all zeros or all ones."""
    ones = (fingerprint(Tensor.of(1.0), dtype) for dtype in ("float32", "bfloat16"))
    return print_ == 0 or any(print_ == one * weight.size % MODULUS for one in ones)


class ModuleMap:
    """A *layer* here is the candidate's, and a *module* is one that the reference's run calls."""

    def __init__(
        self, reference: Inventory, candidate: Inventory, trace: Trace, rules: Rules | None = None
    ) -> None:
        self.ref, self.cand = reference, candidate
        self._trace = trace
        self._times = {path: calls[0].time for path, calls in trace.calls.items() if calls}

        self.held = self._weights_by_module()
        self._module_of = {w.name: module for module, held in self.held.items() for w in held}
        self._matrix_size = {module: _matrix_size(held) for module, held in self.held.items()}
        self._blocks = self._modules_around_matrices()

        self.equals = equal_weights(reference, candidate)
        self._stacks = [
            stack for stack in stacks(reference, candidate) if not self.equals.keys() & stack.cand
        ]
        self._stacked = set[str]().union(*(stack.cand for stack in self._stacks))
        self._claimed = set[str]().union(*self.equals.values(), *(s.ref for s in self._stacks))
        self._takers = self._takers_by_equals()
        self._unmatched = self._unmatched_modules()

        # The candidate's blocks whose experts one side stacks, each with the reference's block.
        self.stacked_blocks = self._blocks_around_stacks()
        self.by_layer = self._counterparts_by_weights()
        for block, module in self.stacked_blocks.items():
            self.by_layer[block] = Counterparts((ModuleOption((module,)),), by_value=False)
        self.dropped: set[str] = set()  # the reference's modules that the rules say nothing needs
        self._apply(rules)

    def holder(self, layer: str) -> str | None:
        """The reference's module that has the weights of this one of the candidate, if only one."""
        counterparts = self.by_layer.get(layer)
        if counterparts and counterparts.by_value and len(counterparts.options) == 1:
            return counterparts.options[0].modules[0]
        return None

    def holding(self, layer: str) -> list[str]:
        """The reference's modules with a matrix that equals one of this layer of the candidate."""
        return self._modules_with(filter(is_matrix, self.cand.by_path[layer].weights))

    def copies_of(self, weights: Iterable[str]) -> set[str]:
        """The candidate's weights that have the values of these of the reference's."""
        wanted = set(weights)
        return {name for name, sources in self.equals.items() if not wanted.isdisjoint(sources)}

    def is_unmatched(self, module: str) -> bool:
        """Whether none of a reference layer's weights turned up in the candidate."""
        return module in self._unmatched

    def weights_differ(self, layer: Layer, module: str | None) -> bool:
        of_module = [] if module is None else self.held.get(module, [])
        if any(weight.name not in self._claimed for weight in of_module):
            return True
        floats = (weight.name for weight in layer.weights if "float" in weight.dtype)
        return any(name not in self.equals and name not in self._stacked for name in floats)

    # What is known of the reference.

    def _called_module(self, path: str) -> str | None:
        """A layer that is never called, as in a fused attention, is part of the one above it."""
        return next((above for above in ancestors(path) if above in self._times), None)

    def _weights_by_module(self) -> dict[str, list[Weight]]:
        held = defaultdict(list)
        for layer in self.ref.layers:
            module = self._called_module(layer.path)
            for weight in layer.weights:
                if module is not None and weight.name in self.ref.fingerprints:
                    held[module].append(weight)
        return held

    def _modules_around_matrices(self) -> set[str]:
        """One that holds a matrix, at any depth, does more than to apply a vector of its own."""
        paths: set[str] = set()
        for module, size in self._matrix_size.items():
            if size:
                paths.update(ancestors(module))
        return paths

    def _takers_by_equals(self) -> dict[frozenset[str], list[str]]:
        """For each set of the reference's weights, the candidate's that equal just those."""
        takers = defaultdict(list)
        for name, equals in self.equals.items():
            takers[frozenset(equals)].append(name)
        return takers

    def _unmatched_modules(self) -> list[str]:
        """In the order of the run: those whose matrices, or else vectors, did not all turn up."""
        tied: set[str] = set()
        for weight in self.ref.weights:
            if weight.tied_to:
                tied |= {weight.name, weight.tied_to}
        matched = set(self._claimed)
        for equals, takers in self._takers.items():
            if len(takers) < len(equals):  # of two tied weights, the candidate may have one right
                matched -= equals & tied
        unmatched, miscopied = [], self._miscopied()
        for module in sorted(self.held, key=self._times.__getitem__):
            main = _main(self.held[module])
            if module in miscopied or any(weight.name not in matched for weight in main):
                unmatched.append(module)
        return unmatched

    def _miscopied(self) -> set[str]:
        """The modules that were exported into several graphs, and are right in only some."""
        are_equal = defaultdict(set)
        for layer in self.cand.layers:
            learnt = [weight for weight in layer.weights if not weight.buffer]
            if layer.alias and learnt:
                are_equal[layer.alias].add(all(w.name in self.equals for w in _main(learnt)))
        return {module for module, outcomes in are_equal.items() if len(outcomes) > 1}

    def _modules_with(self, weights: Iterable[Weight]) -> list[str]:
        """Those that hold an equal of any of these weights of the candidate."""
        names = (name for weight in weights for name in self.equals.get(weight.name, ()))
        modules = {self._module_of[name] for name in names if name in self._module_of}
        return sorted(modules, key=lambda module: (self._times[module], module))

    # The counterparts of each layer.

    def _blocks_around_stacks(self) -> dict[str, str]:
        """No layer on one side is one expert, so the least blocks with the same weights pair."""
        ref_sizes, cand_sizes = _sizes_beneath(self.ref), _sizes_beneath(self.cand)
        blocks: dict[str, str] = {}
        for stack in self._stacks:
            modules = [path for path in _holders(stack.ref) if path in self._times]
            pairs = []
            for block in _holders(stack.cand):
                pairs += [(block, m) for m in modules if cand_sizes[block] == ref_sizes[m]]
            blocks.update(reversed(pairs[:BLOCKS_TRIED]))
        return blocks

    def _counterparts_by_weights(self) -> dict[str, Counterparts]:
        matrices_beneath = _matrices_beneath(self.cand)
        by_layer: dict[str, Counterparts] = {}
        around_a_pair: set[str] = set()
        for layer in reversed(self.cand.layers):  # the inner layers first
            own_weights = [
                weight for weight in layer.weights if weight.name in self.cand.fingerprints
            ]
            # A mere wrapper of paired layers adds nothing, but a recurrent one runs its cell.
            is_a_wrapper = layer.path in around_a_pair and not any(map(is_matrix, own_weights))
            if is_a_wrapper and layer.kind not in RECURRENT:
                continue
            counterparts = self._counterparts(matrices_beneath[layer.path], own_weights)
            if counterparts and counterparts.options:
                by_layer[layer.path] = counterparts
                if not all(option.part for option in counterparts.options):
                    around_a_pair.update(ancestors(layer.path))
        return by_layer

    def _counterparts(
        self, matrices: list[Weight], own_weights: list[Weight]
    ) -> Counterparts | None:
        """`matrices` are all those beneath a layer, at any depth."""
        telling = matrices or own_weights
        is_stacked = any(weight.name in self._stacked for weight in telling)
        if not telling or is_stacked or len(matrices) > MAX_MATRICES:
            return None
        if not matrices:
            return self._for_vectors(own_weights)
        options = self._by_equal_matrices(matrices)
        if options is not None:
            return Counterparts(tuple(options), by_value=True)
        return Counterparts(tuple(self._by_size(matrices)), by_value=False)

    def _for_vectors(self, vectors: list[Weight]) -> Counterparts:
        length = max(weight.size for weight in vectors)

        def is_alike(module: str) -> bool:
            sizes = (weight.size for weight in self.held[module])
            return module not in self._blocks and max(sizes) == length

        holders = []
        for weight in vectors:
            # A weight that is still at its default is equal to others by no merit of its own.
            if not is_default(weight, self.cand.fingerprints[weight.name]):
                holders.append(list(filter(is_alike, self._modules_with([weight]))))
        fewest = min(filter(None, holders), key=len, default=None)
        if fewest:
            return Counterparts(tuple(_wholes(fewest)), by_value=True)
        possible = dict.fromkeys([*self._unmatched, *self._modules_with(vectors)])
        return Counterparts(tuple(_wholes(filter(is_alike, possible))), by_value=False)

    def _by_equal_matrices(self, matrices: list[Weight]) -> list[ModuleOption] | None:
        """None if their values say nothing."""
        size = size_of(matrices)
        modules = self._modules_with(matrices)
        fitting = self._of_size(modules, size)
        if fitting:
            takers = self._takers.get(frozenset(self.equals.get(matrices[0].name, ())), [])
            if len(takers) > len(modules):  # it may have been given the weights of another layer
                fitting += self._of_size(self._unmatched, size)
            return _wholes(dict.fromkeys(fitting))
        if len(modules) > 1 and _near(sum(map(self._matrix_size.__getitem__, modules)), size):
            return [ModuleOption(tuple(modules))]
        if modules and len(matrices) == 1:
            return self._bands_of(modules, size)
        if all(weight.name in self.equals for weight in matrices):
            return []
        return None

    def _by_size(self, matrices: list[Weight]) -> list[ModuleOption]:
        size = size_of(matrices)
        options = _wholes(self._of_size(self._unmatched, size))
        if len(matrices) == 1:
            options += self._bands_of(self._unmatched, size)
            options += self._fusions(size)
        return options

    def _of_size(self, modules: list[str], size: int) -> list[str]:
        return [module for module in modules if _near(self._matrix_size[module], size)]

    def _bands_of(self, modules: list[str], size: int) -> list[ModuleOption]:
        return [
            ModuleOption((module,), part=True) for module in modules if self._is_fused(module, size)
        ]

    def _is_fused(self, module: str, size: int) -> bool:
        """Whether a module is one matrix, of which one of `size` could be a band."""
        is_one_matrix = sum(map(is_matrix, self.held[module])) == 1
        return is_one_matrix and size < self._matrix_size[module] <= 4 * MAX_FUSED * size

    def _fusions(self, size: int) -> Iterator[ModuleOption]:
        """Runs of unpaired modules that read the same input, and add up to `size`."""
        readers = defaultdict(list)
        for module in self._unmatched:
            activation = self._trace.calls[module][0].main("in")
            if activation:
                readers[activation].append(module)
        for modules in readers.values():
            for start in range(len(modules)):
                for stop in range(start + 2, min(start + MAX_FUSED, len(modules)) + 1):
                    if sum(self._matrix_size[module] for module in modules[start:stop]) == size:
                        yield ModuleOption(tuple(modules[start:stop]))

    # The user's rules.

    def _apply(self, rules: Rules | None) -> None:
        """What the user states comes before any evidence. A rule's function is not needed here."""
        stated: dict[str, set[str]] = defaultdict(set)
        for rule in expanded(rules, (weight.name for weight in self.cand.weights)):
            if rule.target is None:
                for glob in rule.sources:
                    self.dropped |= _paths_matching(self.ref, glob, "reference")
            elif rule.keeps_target:
                for layer in _paths_matching(self.cand, rule.target, "candidate"):
                    stated.setdefault(layer, set())
            else:
                layer = _path_named(self.cand, rule.target, "candidate")
                stated[layer].update(self._modules_named(rule.sources))
        for layer, modules in stated.items():
            self.by_layer[layer] = Counterparts(self._as_stated(layer, modules), by_value=False)

    def _modules_named(self, names: list[str]) -> Iterator[str]:
        for name in names:
            module = self._called_module(_path_named(self.ref, name, "reference"))
            if module is not None:
                yield module

    def _as_stated(self, layer: str, modules: set[str]) -> tuple[ModuleOption, ...]:
        if not modules:
            return ()
        first, *later = sorted(modules, key=self._times.__getitem__)
        size = _matrix_size(self.cand.by_path[layer].weights)
        is_a_band = not later and first in self.held and self._is_fused(first, size)
        return (ModuleOption((first, *later), is_a_band),)


def _wholes(modules: Iterable[str]) -> list[ModuleOption]:
    return [ModuleOption((module,)) for module in modules]


def _main(weights: list[Weight]) -> list[Weight]:
    """A layer's matrices, or else its vectors."""
    return list(filter(is_matrix, weights)) or weights


def _near(a: int, b: int) -> bool:
    return abs(a - b) <= SIZE_SLACK * max(a, b)


def _matrix_size(weights: Iterable[Weight]) -> int:
    return size_of(filter(is_matrix, weights))


def _holders(names: Iterable[str]) -> list[str]:
    """The paths that hold all these weights, the innermost first, but for the model itself."""
    first, *others = (list(ancestors(name))[1:-1] for name in names)
    return [path for path in first if all(path in paths for paths in others)]


def _sizes_beneath(inventory: Inventory) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for weight in inventory.weights:
        if not weight.buffer:
            sizes.update(dict.fromkeys(ancestors(weight.name), weight.size))
    return sizes


def _matrices_beneath(inventory: Inventory) -> dict[str, list[Weight]]:
    matrices: dict[str, list[Weight]] = defaultdict(list)
    for layer in inventory.layers:
        for path in ancestors(layer.path):
            matrices[path] += filter(is_matrix, layer.weights)
    return matrices


def _paths_by_name(model: Inventory) -> dict[str, str]:
    """A rule may name a layer, or one of its weights."""
    paths = {weight.name: layer.path for layer in model.layers for weight in layer.weights}
    return paths | {path: path for path in model.by_path}


def _path_named(model: Inventory, name: str, label: str) -> str:
    paths = _paths_by_name(model)
    return paths[spelling_of(name, paths, f"the {label} has no layer or weight")]


def _paths_matching(model: Inventory, glob: str, label: str) -> set[str]:
    matching = {path for name, path in _paths_by_name(model).items() if named_by(name, [glob])}
    return matching or {_path_named(model, glob, label)}
