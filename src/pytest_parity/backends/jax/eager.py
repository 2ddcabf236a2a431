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

# JAX has no switch for remat. Every remat calls this with its function and its arguments.
_REMAT_MODULE, _REMAT_HOOK = "jax._src.ad_checkpoint", "_remat_static_argnums"


@contextmanager
def eagerly() -> Iterator[None]:
    """With jit off, scan, cond and while are Python's. remat alone would still trace."""
    module = sys.modules.get(_REMAT_MODULE)
    with ExitStack() as stack:
        stack.enter_context(jax.disable_jit())
        hook = getattr(module, _REMAT_HOOK, None)
        if hook and not isinstance(hook, functools.partial):
            stack.enter_context(patched(module, _REMAT_HOOK, functools.partial(_untraced, hook)))
        yield


def _untraced(hook: Callable[..., Any], fun: Any, static: Any, args: Any) -> tuple[Any, Any]:
    """A function that runs on the true arguments, so that remat traces only its result."""
    function, dynamic = hook(fun, static, args)
    if not jax.config.jax_disable_jit:  # another thread's call, or JAX's own while it compiles
        return function, dynamic
    core = extended if hasattr(extended, "take_current_trace") else jax.core
    with core.take_current_trace() as outer:
        pass

    def run(*traced: Any, **keywords: Any) -> Any:
        if jax.tree.leaves(keywords):  # the hook is not shown their values
            return function(*traced, **keywords)
        with core.set_current_trace(outer):
            return function(*jax.tree.map(_as_array, dynamic), **keywords)

    return run, dynamic


def _as_array(value: Any) -> Any:
    """Under remat, code may count on a number having an array's methods."""
    is_plain = isinstance(value, (np.ndarray, np.generic, int, float, complex))
    return jnp.asarray(value) if is_plain else value
