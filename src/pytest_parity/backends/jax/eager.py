"""Runs JAX code one operation at a time, on arrays that have values."""

from __future__ import annotations

import functools
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend import core as extended

from ..introspection import patched

# `jax.remat` (or `jax.checkpoint`) traces its function even with jit off, and has no switch. But it
# first passes the function and its arguments through this private helper, which we can replace.
_REMAT_MODULE, _REMAT_HOOK = "jax._src.ad_checkpoint", "_remat_static_argnums"


@contextmanager
def eagerly() -> Iterator[None]:
    """Turns jit off, which makes plain Python of scan, cond and while, and patches remat."""
    module = sys.modules.get(_REMAT_MODULE)
    with ExitStack() as stack:
        stack.enter_context(jax.disable_jit())
        hook = getattr(module, _REMAT_HOOK, None)
        is_patched = isinstance(hook, functools.partial)  # by an enclosing `eagerly`
        if hook and not is_patched:
            stack.enter_context(patched(module, _REMAT_HOOK, functools.partial(_untraced, hook)))
        yield


def _untraced(hook: Callable[..., Any], fun: Any, static: Any, args: Any) -> tuple[Any, Any]:
    """Stands in for JAX's helper, which gives the function to trace and its dynamic arguments.

    The function given here ignores remat's tracers. It runs on the real arguments, outside remat's
    trace, so the tensors inside it have values and remat sees only the result.
    """
    function, dynamic = hook(fun, static, args)
    if not jax.config.jax_disable_jit:  # another thread's call, or JAX's own while it compiles
        return function, dynamic
    core = extended if hasattr(extended, "take_current_trace") else jax.core
    with core.take_current_trace() as outer_trace:
        pass  # entered only to learn which trace is current, before remat starts its own

    def run(*traced: Any, **keywords: Any) -> Any:
        if jax.tree.leaves(keywords):  # the helper never sees keywords, so we have only tracers
            return function(*traced, **keywords)
        with core.set_current_trace(outer_trace):
            return function(*jax.tree.map(_as_array, dynamic), **keywords)

    return run, dynamic


def _as_array(value: Any) -> Any:
    """remat would have made a tracer of a plain number, so the code may call array methods."""
    is_plain = isinstance(value, (np.ndarray, np.generic, int, float, complex))
    return jnp.asarray(value) if is_plain else value
