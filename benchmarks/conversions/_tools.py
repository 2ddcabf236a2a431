"""Random weights, inputs and state-dict edits that the pairs share."""

from __future__ import annotations

import math
import re

import numpy as np
import torch

VOCAB = 96


def tokens(batch, length):
    # From 3 up, because some models treat the first ids as padding.
    return np.random.randint(3, VOCAB, (batch, length))


def normal(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


def _draw(name, value, fan_in, gain):
    """A random value for one weight, large enough that misplacing it shows in the output."""
    if name.endswith(("var", "variance")):
        return np.random.uniform(0.5, 1.5, value.shape).astype(np.float32)
    noise = normal(*value.shape)
    if value.min() == value.max():
        # Norms and biases stay centred where their library starts them, at 0 or 1.
        return value + 0.2 * noise
    if gain and value.ndim == 4:
        return noise * (gain / math.sqrt(fan_in))
    return 0.2 * noise


def random_torch(model, conv_gain=None):
    """Redraw all weights and running statistics; `conv_gain` scales kernels by their fan-in."""
    statistics = [(name, x) for name, x in model.named_buffers() if "running_" in name]
    for name, x in [*model.named_parameters(), *statistics]:
        value = _draw(name, x.detach().numpy(), math.prod(x.shape[1:]), conv_gain)
        x.data.copy_(torch.from_numpy(value))
    return model.eval()


def random_keras(model, conv_gain=None):
    for x in model.weights:
        depthwise = x.ndim == 4 and x.shape[-1] == 1
        fan_in = math.prod(x.shape[:2] if depthwise else x.shape[:-1])
        x.assign(_draw(x.name, x.numpy(), fan_in, conv_gain))
    return model


def random_tree(tree, conv_gain=None):
    import jax

    def draw(path, x):
        value = _draw(str(path[-1].key), np.asarray(x), math.prod(x.shape[:-1]), conv_gain)
        return jax.numpy.asarray(value)

    return jax.tree_util.tree_map_with_path(draw, tree)


def arrays(model):
    """A torch model's state as numpy arrays."""
    return {name: x.numpy() for name, x in model.state_dict().items()}


def renamed(state, *rules):
    """`state` with each (pattern, replacement) applied to every name, in order."""
    result = {}
    for name, x in state.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = x
    return result


def load(model, state):
    """Load arrays into a torch model, strictly but for the batch counters."""
    counters = {k: x for k, x in model.state_dict().items() if k.endswith("num_batches_tracked")}
    model.load_state_dict(counters | {k: torch.tensor(np.array(x)) for k, x in state.items()})


def batch_norm(prefix, values):
    """torch's entries for a batch norm's (scale, bias, mean, variance)."""
    names = ("weight", "bias", "running_mean", "running_var")
    return {f"{prefix}.{name}": x for name, x in zip(names, values)}


def regroup(weight, *sizes):
    """Read the rows as a grid of `sizes` and swap the grid's last two axes."""
    grid = weight.reshape(*sizes, -1)
    return grid.swapaxes(len(sizes) - 2, len(sizes) - 1).reshape(weight.shape)


def plain(model, x):
    return model(x)


def logits(model, ids):
    return model(ids, use_cache=False).logits


def hidden(model, x):
    return model(x).last_hidden_state
