"""Time and memory of converting a 135M model by running, against a forward pass of 128 tokens.

SmolLM2 goes into transformers' Phi-3 code, which fuses Q, K and V, and the gate with the up
projection. Run: python -m benchmarks.converting
"""

import time
import tracemalloc

import torch
import transformers

from benchmarks._timing import best_times, verdict
from pytest_parity import load, transfer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, MOST = 128, 60
SHARED = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
SHARED += "num_key_value_heads rms_norm_eps tie_word_embeddings pad_token_id eos_token_id"


def blank(source):
    settings = {name: getattr(source.config, name) for name in SHARED.split()}
    config = transformers.Phi3Config(**settings, rope_parameters=source.config.rope_parameters)
    return transformers.Phi3ForCausalLM(config).eval()


def main():
    source, ids = load(f"hf:{NAME}", dtype="float32"), torch.arange(100, 100 + TOKENS)[None]
    inputs, target = {"input_ids": ids[:, :16], "use_cache": False}, blank(source)
    with torch.no_grad():
        (forward,) = best_times(lambda: source(ids))
    start = time.perf_counter()
    transfer(source, target, inputs=inputs)
    taken = time.perf_counter() - start
    with torch.no_grad():
        torch.testing.assert_close(target(ids).logits, source(ids).logits, atol=1e-3, rtol=1e-3)
    passes = taken / forward
    print(
        f"transfer on 16 tokens: {taken:.0f} s, {passes:.0f} forward passes of {forward:.2f} s "
        f"(at most {MOST}: {verdict(passes <= MOST)})"
    )

    target = blank(source)
    tracemalloc.start()  # numpy reports to it, and every copy of a weight is numpy's
    transfer(source, target, inputs=inputs)
    peak = tracemalloc.get_traced_memory()[1]
    sizes = [weight.nbytes for weight in source.parameters()]
    print(
        f"its peak memory: {peak / 1e6:.0f} MB, {peak / sum(sizes):.2f} of a model, whose largest "
        f"weight is {max(sizes) / sum(sizes):.2f} (under one copy: {verdict(peak < sum(sizes))})"
    )


if __name__ == "__main__":
    main()
