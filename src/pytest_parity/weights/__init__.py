"""Which weight of one model is which of another.

- `models/` pairs the weights of two live models, by their layers' kinds, shapes and data flow. It
  needs no values, so `transfer` can use it. So does `gradients`.
- `checkpoints/` pairs the tensors of two files, by name and then by value, for `parity diff`.
- `line_up.py` uses the first where it can and the second for the rest, for `parity.weights`.
- `layers/` pairs whole modules, by the fingerprints of their weights, for the search in `bisect`.
- `quantised_rows.py` pairs the rows of a quantised model with those that they round.

A weight that is made from others is always a `Term`, of `core/terms.py`. `formulas/` builds,
inverts and writes terms. `rules.py` reads the user's `rules=`, `live.py` shows a model as a
checkpoint, and `repairs.py` says why two paired weights differ.
"""
