"""Time and memory of `bisect`, against one plain run of both models.

Run: python -m benchmarks.bisection [smollm] [gru] [wav2vec2] [gpt2] [small] [growth] [memory]
"""

import copy
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from contextlib import nullcontext

import numpy as np
import torch
import transformers

from benchmarks._timing import best_times, verdict
from fixtures import wav2vec2
from fixtures.audio import load_batch
from pytest_parity import Parity, load, transfer
from pytest_parity.core.store import DEFAULT_BUDGET_MB

PASSING, FAILING = 4, 12
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hidden(model, *inputs):
    return model(*inputs).last_hidden_state


def ratio(reference, candidate, inputs, ref_call, cand_call, *, faulty=None):
    """Seconds for a plain run of both, and for bisect."""

    def plain():
        with torch.no_grad():
            ref_call(reference, *inputs), cand_call(candidate, *inputs)

    def bisect():
        check = Parity().bisect(
            reference, candidate, inputs=inputs, ref_call=ref_call, cand_call=cand_call
        )
        expected = [faulty] if faulty else []
        assert [finding.candidate for finding in check.findings] == expected, check

    return best_times(plain, bisect, rounds=2)


def show(label, plain, bisect, target):
    times = bisect / plain
    print(
        f"{label:<32}{bisect:6.2f} s, {times:4.1f} times a plain run of {plain:.2f} s"
        f" (at most {target}: {verdict(times <= target)})"
    )


def time_wav2vec2():
    wav2vec2.build()
    reference = load(f"fairseq:{wav2vec2.FINETUNED}", python=wav2vec2.FAIRSEQ_PYTHON)
    candidate = wav2vec2.load_hub_model(attn_implementation="eager")
    audio = torch.from_numpy(load_batch().values[:1])
    calls = (
        lambda model, x: model(source=x, padding_mask=None)["encoder_out"].transpose(0, 1),
        lambda model, x: model(x).logits,
    )
    for label, target, fault in (
        ("passing", PASSING, nullcontext()),
        ("one fault", FAILING, wav2vec2.planted(candidate, "epsilon")),
    ):
        with fault as faulty:
            times = ratio(reference, candidate, (audio,), *calls, faulty=faulty)
        show(f"wav2vec2, {label}", *times, target)


def kernels(build):
    """The same weights under two attention kernels."""
    reference = build().eval()
    candidate = copy.deepcopy(reference)
    reference.set_attn_implementation("eager")
    candidate.set_attn_implementation("sdpa")
    return reference, candidate


def tokens(length):
    return (torch.randint(1000, (1, length), generator=torch.Generator().manual_seed(0)),)


def gpt2():
    return transformers.GPT2Model.from_pretrained("openai-community/gpt2", use_cache=False)


def seeded_gpt2(layers, width):
    torch.manual_seed(0)
    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64}
    return transformers.GPT2Model(transformers.GPT2Config(**sizes, use_cache=False))


def time_gpt2():
    pair = kernels(gpt2)
    show("GPT-2, passing", *ratio(*pair, tokens(256), hidden, hidden), PASSING)
    pair[1].h[6].mlp.act = torch.nn.GELU()
    times = ratio(*pair, tokens(256), hidden, hidden, faulty="h.6.mlp.act")
    show("GPT-2, one fault", *times, FAILING)


def logits(model, ids):
    return model(ids, use_cache=False).logits


def time_smollm():
    reference = load(f"hf:{SMOLLM}", dtype="float32", attn_implementation="sdpa")
    for label, options, target in (
        ("SmolLM2, SDPA against eager", {"dtype": "float32", "attn_implementation": "eager"}, 4),
        ("SmolLM2 against bfloat16", {"dtype": "bfloat16"}, 7),
    ):
        candidate = load(f"hf:{SMOLLM}", **options)
        show(label, *ratio(reference, candidate, tokens(128), logits, logits), target)


class Recurrent(torch.nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.cell = torch.nn.GRUCell(width, width)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(step, state)
        return state


def called(model, *inputs):
    return model(*inputs)


def loop(steps):
    torch.manual_seed(0)
    model = Recurrent().eval()
    return ratio(model, copy.deepcopy(model), (torch.randn(8, steps, 256),), called, called)


def time_gru():
    show("a GRU cell, 500 calls", *loop(500), 5)


def first_call(framework):
    """With all that is compiled or imported for it, against a warm plain run."""
    torch.manual_seed(0)
    widths = [torch.nn.Linear(256, 256), torch.nn.LayerNorm(256), torch.nn.Tanh()]
    model = torch.nn.Sequential(*(copy.deepcopy(each) for each in widths * 4)).eval()
    x, call = torch.randn(8, 64, 256), called
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    if framework == "ONNX":
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, (x,), f"{folder}/m.onnx", dynamo=False)
            port, call = load(f"onnx:{folder}/m.onnx"), lambda graph, x: graph(x)[0]
    else:
        from flax import nnx

        makers = (
            lambda: nnx.Linear(256, 256, rngs=nnx.Rngs(0)),
            lambda: nnx.LayerNorm(256, epsilon=1e-5, use_fast_variance=False, rngs=nnx.Rngs(0)),
            lambda: nnx.tanh,
        )
        transfer(model, port := nnx.Sequential(*(make() for make in makers * 4)))
    start = time.perf_counter()
    assert Parity().bisect(model, port, inputs=x, cand_call=call)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        [plain] = best_times(lambda: (model(x), np.asarray(call(port, x.numpy()))))
    show(f"{framework}, the first bisect", plain, seconds, 40)


def time_small():
    for framework in ("ONNX", "Flax"):
        in_a_fresh_process("first_call", framework)


def deep(layers):
    return ratio(*kernels(lambda: seeded_gpt2(layers, 256)), tokens(256), hidden, hidden)


def renamed(count):
    values = np.random.default_rng(0).standard_normal((count, 8, 8), np.float32)
    old = {f"blocks.{n}.weight": each for n, each in enumerate(values)}
    new = {f"stage{n}_kernel": each.astype("f2").astype("f4") for n, each in enumerate(values)}

    def compare():
        assert Parity().weights(old, new, atol=0.01)

    return None, *best_times(compare, rounds=1)


def time_growth():
    for what, work, size in (("layers", deep, 4), ("steps", loop, 200), ("tensors", renamed, 5000)):
        (_, few), (_, many) = work(size), work(10 * size)
        print(
            f"{f'{10 * size:,} {what} against {size:,}':<32}{many:6.2f} s, {many / few:4.1f} times "
            f"{few:.2f} s (at most 12: {verdict(many / few <= 12)})"
        )


def resident_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


def peak_mb(work):
    """The work runs on the main thread, as a test does: malloc treats other threads differently."""
    samples, done = [resident_mb()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(resident_mb())

    threading.Thread(target=sample, daemon=True).start()
    work()
    done.set()
    return max(samples)


def long_input():
    pair = kernels(lambda: wav2vec2.load_hub_model().wav2vec2)
    return pair, (torch.from_numpy(load_batch().values[:1]).repeat(1, 10),), None


def large_pair():
    return kernels(lambda: seeded_gpt2(28, 1024)), tokens(128), None


def long_input_with_a_fault():
    pair, inputs, _ = long_input()
    pair[1].encoder.layers[5].feed_forward.intermediate_act_fn = torch.nn.GELU("tanh")
    return pair, inputs, "encoder.layers.5.feed_forward.intermediate_act_fn"


def large_pair_in_bf16():
    (reference, candidate), _, _ = large_pair()
    # Few tokens, since a CPU without bf16 instructions takes seconds for each.
    return (reference, candidate.bfloat16()), tokens(4), None


HEAVY = {
    "wav2vec2, 46 s of audio": long_input,
    "the same, with one fault": long_input_with_a_fault,
    "a pair of 400M parameters": large_pair,
    "the same, one side in bf16": large_pair_in_bf16,
}


def measure_memory(label):
    quieten()
    pair, inputs, faulty = HEAVY[label]()

    def plain():
        with torch.no_grad():
            for model in pair:
                model(*inputs)

    def bisect():
        check = Parity().bisect(*pair, inputs=inputs, ref_call=hidden, cand_call=hidden)
        expected = [faulty] if faulty else []
        assert [finding.candidate for finding in check.findings] == expected, check

    own = peak_mb(plain)
    extra = peak_mb(bisect) - own
    print(
        f"{label:<32}{extra:6,.0f} MB over the {own:,.0f} MB of a plain run"
        f" (at most {DEFAULT_BUDGET_MB:,}: {verdict(extra <= DEFAULT_BUDGET_MB)})"
    )


def in_a_fresh_process(function, argument):
    code = f"from benchmarks.bisection import {function}; {function}({argument!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


def memory():
    for case in HEAVY:  # so that the heap holds nothing else
        in_a_fresh_process("measure_memory", case)


def quieten():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


PARTS = {
    "smollm": time_smollm,
    "gru": time_gru,
    "wav2vec2": time_wav2vec2,
    "gpt2": time_gpt2,
    "small": time_small,
    "growth": time_growth,
    "memory": memory,
}

if __name__ == "__main__":
    quieten()
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
