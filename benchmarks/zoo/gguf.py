"""llama.cpp against transformers, on tiny seeded models: `python -m benchmarks.zoo.gguf [NAME...]`.

Each architecture is converted and quantised by llama.cpp's tools, and must pass. Then two rows of
one weight are exchanged, which must be placed.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import numpy as np

from fixtures import gguf_files
from pytest_parity import Check, Parity, UsageError, load

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 64},
    "granite": {"residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 4.0},
    "olmo": {},
    "olmo2": {},
    "phi": {"num_key_value_heads": 4, "intermediate_size": 1024},
    "stablelm": {},
    "starcoder2": {},
    "cohere": {"model_max_length": 64},
    "gpt_neox": {"num_key_value_heads": 4},
    "smollm3": {},
    "mixtral": {"num_local_experts": 4},
    "olmoe": {**_EXPERTS, "num_key_value_heads": 4},
    "qwen3_moe": {**_EXPERTS, "head_dim": 64, "norm_topk_prob": True},
    "mamba": {"intermediate_size": 512},
}
IDS = np.random.default_rng(0).integers(10, 49152, (2, 20))
FILES = ("F32", "Q4_K_M", "exchanged")
# The layer whose rows are exchanged, in a transformer and in Mamba.
WRONG_LAYERS = ("blk.1.attn_output", "blk.1.ssm_out")


def files_of(folder: Path, name: str) -> dict[str, Path]:
    exact = folder / f"{name}.gguf"
    small = gguf_files.quantised(exact, "Q4_K_M")
    wrong = gguf_files.with_rows(small, folder / "wrong.gguf", exchanged)
    return dict(zip(FILES, (exact, small, wrong)))


def exchanged(name: str, rows: np.ndarray) -> np.ndarray | None:
    wanted = name in (f"{layer}.weight" for layer in WRONG_LAYERS)
    return rows[[1, 0, *range(2, len(rows))]] if wanted else None


def bisected(folder: Path, path: Path) -> Check:
    reference, port = load(f"hf:{folder}"), load(f"gguf:{path}", python=gguf_files.LLAMA)
    return Parity().bisect(reference, port, inputs=IDS, ref_call=lambda m, ids: m(ids).logits)


def is_placed(check: Check) -> bool:
    places = [finding.candidate or "" for finding in check.findings]
    return any(place.removesuffix(".weight") in WRONG_LAYERS for place in places)


def outcome(folder: Path, path: Path) -> str:
    try:
        check = bisected(folder, path)
    except UsageError as error:
        return f"refused: {error}"
    if not check and len(sys.argv) > 1 and path.stem != "wrong":
        print(check)
    return "passes" if check else f"fails at {check.findings[0].candidate}"


def main() -> None:
    chosen = {name: ARCHITECTURES[name] for name in sys.argv[1:]} or ARCHITECTURES
    print("| Architecture | F32 | Q4_K_M | Two rows exchanged |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        gguf_files.tiny(folder, chosen)
        for name in chosen:
            row = (outcome(folder / name, path) for path in files_of(folder, name).values())
            print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
