"""`parity check` on a pair that is larger than the memory it may use.

Run: python -m benchmarks.large [BLOCKS]. It needs 13 GB in TMPDIR for its 28 blocks.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from benchmarks._timing import verdict

CAP_MB = 4096
SIZES = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


def write_pair(root, blocks):
    """One shard for each tensor, so that no more than that is ever in memory."""
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=blocks)
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        shapes = {n: w.shape for n, w in transformers.LlamaForCausalLM(config).named_parameters()}
    faulty = f"model.layers.{blocks - 1}.mlp.up_proj"
    torch.manual_seed(0)
    for side in ("a", "b"):
        config.save_pretrained(root / side)
        index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
        (root / side / "model.safetensors.index.json").write_text(json.dumps(index))
    for name, shape in shapes.items():
        values = torch.randn(shape).mul_(0.02).add_(len(shape) == 1)
        for side in ("a", "b"):
            values *= 1.05 if (side, name) == ("b", f"{faulty}.weight") else 1
            save_file({name: values.bfloat16()}, root / side / f"{name}.safetensors")
    return faulty, sum(shape.numel() for shape in shapes.values())


def anonymous_mb(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("RssAnon")), 0)


def main(blocks=28):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        faulty, size = write_pair(root, blocks)
        np.savez(root / "ids.npz", input_ids=np.arange(100, 108)[None])
        command = ["-m", "pytest_parity", "check", "a", "b", "--inputs", "ids.npz", "--json", "r"]
        start, peak = time.perf_counter(), 0
        with subprocess.Popen([sys.executable, *command], cwd=root) as child:
            while child.poll() is None:
                peak = max(peak, anonymous_mb(child.pid))
                time.sleep(0.01)
        findings = json.loads((root / "r").read_text())["tests"][0]["checks"][0]["findings"]
    assert [finding["candidate"] for finding in findings] == [faulty], findings
    print(
        f"a bf16 pair of {size / 1e9:.1f}B parameters: the fault is placed in "
        f"{time.perf_counter() - start:.0f} s, with {peak:,.0f} MB of anonymous memory "
        f"(at most {CAP_MB:,}: {verdict(peak <= CAP_MB)})"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
