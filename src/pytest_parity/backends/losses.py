"""What a loss function may return."""

from __future__ import annotations

from typing import Any, Callable, Mapping

from ..errors import UsageError


def own_loss(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The loss of a model that computes its own, which is the default."""
    return model(*args, **kwargs)


def loss_in(output: Any, is_tensor: Callable[[Any], bool]) -> Any:
    """The output itself, or its `loss` field."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if loss is None or not is_tensor(loss):
        raise UsageError(
            f"the loss is a {type(output).__name__}, not a scalar tensor of the model's framework; "
            "give ref_loss= and cand_loss= that return one, without .item() or .numpy()"
        )
    if any(length != 1 for length in loss.shape):
        raise UsageError(
            f"the loss has shape {tuple(loss.shape)}, and is not a scalar; give ref_loss= and "
            "cand_loss= that reduce it, with a sum or a mean"
        )
    return loss
