"""Scores `transfer` on a correct port whose weights have been replaced by fresh values."""

from __future__ import annotations

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.independent.case import Case
from benchmarks.independent.verify import output_error
from pytest_parity import UsageError, transfer

CASE = "clean-port"
TOLERANCE = 1e-4
ENOUGH = 0.75
STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


class Stored(NamedTuple):
    """A tensor of floats that a model's checkpoint would hold."""

    values: np.ndarray
    is_learnt: bool  # by gradients, or as a running statistic
    assign: Callable[[np.ndarray], None]


def transfer_case(name: str, build, options: argparse.Namespace) -> Counter[str]:
    case = build()
    if _framework(case.candidate) is None:
        print(f"{name:52}         left out: its port cannot be written to", flush=True)
        return Counter()
    second = _second_inputs(case)
    case = _with_fresh_weights(case)
    assert not _agrees(case), "the fresh weights changed nothing"
    start = time.process_time()
    try:
        said = str(_transferred(case))
        verdict = "converted"
    except UsageError as refusal:
        said, verdict = str(refusal), "refused"
    seconds = time.process_time() - start
    judged = [case, replace(case, inputs=second)] if second else [case]
    if verdict == "converted" and not all(map(_agrees, judged)):
        verdict = "WRONG"
    remark = "" if second else " (it has no second input)"
    print(f"{name:52}{seconds:5.1f} s  {verdict}{remark}", flush=True)
    if options.verbose:
        print(f"\n{said}\n", flush=True)
    return Counter({verdict: 1})


def summary(total: Counter[str]) -> str:
    return (
        f"{total['converted']}/{total.total()} converted, {total['WRONG']} wrongly, "
        f"{total['crashes']} crashes"
    )


def falls_short(total: Counter[str]) -> bool:
    return bool(total["WRONG"] or total["crashes"]) or total["converted"] < ENOUGH * total.total()


def _transferred(case: Case):
    calls = {"ref_call": case.ref_call, "cand_call": case.cand_call}
    return transfer(case.reference, case.candidate, inputs=case.inputs, mask=case.mask, **calls)


def _agrees(case: Case) -> bool:
    return output_error(case) < TOLERANCE


# A second input.


def _second_inputs(case: Case) -> tuple[np.ndarray, ...] | None:
    """Other values, on which the port agrees with its reference while it has its own weights."""
    for with_ids in (True, False):  # integers may be sizes or positions, which must stay
        random = np.random.default_rng(7)
        inputs = tuple(_varied(given, random, with_ids) for given in case.inputs)
        if all(new is given for new, given in zip(inputs, case.inputs)):
            continue
        try:
            if _agrees(replace(case, inputs=inputs)):
                return inputs
        except Exception:
            continue
    return None


def _varied(given, random: np.random.Generator, with_ids: bool):
    if not isinstance(given, np.ndarray):
        return given
    if given.dtype.kind == "f" and len(np.unique(given)) > 2:  # a mask has two values
        shuffled = random.permutation(given.ravel()).reshape(given.shape)
        return (shuffled * random.uniform(0.8, 1.2, given.shape)).astype(given.dtype)
    if given.dtype.kind in "iu" and with_ids:
        return _other_ids(given, random)
    return given


def _other_ids(ids: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An id that occurs more than once may be a pad or a marker, so only the others change."""
    values, counts = np.unique(ids, return_counts=True)
    plain = values[counts == 1]
    if len(plain) < 2:
        return ids
    allowed = np.setdiff1d(np.arange(plain.min(), plain.max() + 1), values[counts > 1])
    drawn = random.choice(allowed, ids.shape)
    return np.where(np.isin(ids, plain), drawn, ids).astype(ids.dtype)


# Fresh weights.


def _with_fresh_weights(case: Case) -> Case:
    """A tensor that is not learnt is replaced only if the reference stores the same numbers.

    Otherwise it is a table that the port's code computes.
    """
    candidate = case.candidate
    if _framework(candidate) == "linen":  # a bound module cannot change, so it gets its own dicts
        import jax
        from flax.core import unfreeze

        variables = jax.tree.map(lambda leaf: leaf, unfreeze(candidate.variables))
        stored = list(_in_collections(variables))
    else:
        stored = list(_stored(candidate))
    of_reference = [tensor.values for tensor in _stored(case.reference)]
    random = np.random.default_rng(11)
    for tensor in stored:
        if tensor.is_learnt or any(_same_numbers(tensor.values, held) for held in of_reference):
            tensor.assign(_fresh(tensor.values, random))
    if _framework(candidate) == "linen":
        candidate = candidate.unbind()[0].bind(variables)
    return replace(case, candidate=candidate)


def _same_numbers(first: np.ndarray, second: np.ndarray) -> bool:
    if first.size != second.size:
        return False
    return np.array_equal(np.sort(first, axis=None), np.sort(second, axis=None))


def _fresh(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Of the same scale. What was all positive, as a variance is, stays so."""
    noise = random.standard_normal(values.shape, np.float32)
    if (values > 0).all():
        return np.asarray(values.mean() * np.exp(0.3 * noise), values.dtype)
    return np.asarray(values.mean() + (values.std() or 0.1) * noise, values.dtype)


def _framework(model) -> str | None:
    if isinstance(model, torch.nn.Module):
        return "torch"
    for base in type(model).__mro__:
        for package in ("keras", "flax.nnx", "flax.linen"):
            if base.__module__.startswith(f"{package}."):
                return package.removeprefix("flax.")
    return None


def _stored(model) -> Iterator[Stored]:
    framework = _framework(model)
    if framework == "torch":
        yield from _in_torch(model)
    elif framework == "keras":
        yield from _in_keras(model)
    elif framework == "nnx":
        yield from _in_nnx(model)
    elif framework == "linen":
        yield from _in_collections(model.variables)


def _in_torch(model: torch.nn.Module) -> Iterator[Stored]:
    saved = model.state_dict().keys()
    buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    for name, tensor in [*model.named_parameters(), *buffers]:

        def assign(values, tensor=tensor):
            tensor.data = torch.tensor(values, dtype=tensor.dtype)

        if tensor.is_floating_point():
            is_learnt = tensor.requires_grad or name.endswith(STATISTICS)
            yield Stored(tensor.detach().float().numpy(), is_learnt, assign)


def _in_keras(model) -> Iterator[Stored]:
    for weight in model.weights:
        if "float" in weight.dtype:
            is_learnt = weight.trainable or weight.name.endswith(STATISTICS)
            yield Stored(weight.numpy(), is_learnt, weight.assign)


def _in_nnx(model) -> Iterator[Stored]:
    from flax import nnx

    for _, variable in nnx.iter_graph(model):

        def assign(values, variable=variable):
            variable[...] = values

        if isinstance(variable, nnx.Variable) and _is_of_floats(variable.get_value()):
            is_learnt = isinstance(variable, nnx.Param | nnx.BatchStat)
            yield Stored(np.asarray(variable[...]), is_learnt, assign)


def _in_collections(tree, path: tuple[str, ...] = ()) -> Iterator[Stored]:
    """Of a linen module's variables."""
    import jax.numpy as jnp

    for key, node in tree.items():
        is_boxed = hasattr(node, "unbox")  # with the names of its axes
        leaf = node.unbox() if is_boxed else node

        def assign(values, key=key, node=node, is_boxed=is_boxed):
            array = jnp.asarray(values)
            tree[key] = node.replace_boxed(array) if is_boxed else array

        if hasattr(node, "items"):
            yield from _in_collections(node, (*path, key))
        elif _is_of_floats(leaf):
            is_learnt = path[0] in ("params", "batch_stats")
            yield Stored(np.asarray(leaf), is_learnt, assign)


def _is_of_floats(value) -> bool:
    return "float" in str(getattr(value, "dtype", ""))
