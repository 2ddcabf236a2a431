"""The two folders that diff.json compares. It was made from them, so they may not change."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file


def write_folders(parent):
    """They differ in each way that the JSON has keys for."""
    table = np.arange(12, dtype="float32").reshape(3, 4)
    a = {f"layers.{n}.weight": table + n for n in range(3)}
    a |= {"head.weight": table * 3, "norm.weight": table[0], "only_a": table[1] * 7}
    b = {f"layers.{n}.weight": table + n for n in range(2)}
    b |= {"layers.2.weight": table + 2.5, "head.weight": (table * 3).T.copy()}
    b |= {"norm.weight": table[0].astype("float16"), "only_b": table[:2] * 9}
    for name, tensors, epsilon in (("a", a, 1e-5), ("b", b, 1e-6)):
        folder = Path(parent, name)
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"layer_norm_eps": epsilon}))
    Path(parent, "b", "extra.safetensors").write_bytes(b"cut short")
