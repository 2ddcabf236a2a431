"""Faults in mixtures of experts."""

import torch
from torch.nn import functional

from benchmarks.hidden.case import Case, register, run
from benchmarks.hidden.common import DECODER, logits, sides, text


@register
def mixtral_tokens_over_capacity():
    """Each expert has a buffer of 64 tokens, and drops those that do not fit."""
    reference, candidate, correct = sides("MixtralForCausalLM", DECODER | {"num_local_experts": 4})

    def drop_overflow(router, _, routing):
        scores, weights, chosen = routing
        load = functional.one_hot(chosen, router.num_experts).sum(1).cumsum(0)
        return scores, weights * (load.gather(1, chosen) <= 64), chosen

    for layer in candidate.model.layers:
        layer.mlp.gate.register_forward_hook(drop_overflow)
    return Case(reference, candidate, correct, text(), text(48, 48, 48, 48), logits)


@register
def qwen3_moe_one_expert_not_loaded():
    """One expert of 32 keeps random weights, and a short prompt is not routed to it."""
    settings = DECODER | {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    reference, candidate, correct = sides("Qwen3MoeForCausalLM", settings)
    block = candidate.model.layers[1].mlp
    inputs, witness = text(), text(64)

    chosen = []
    with block.gate.register_forward_hook(lambda _, args, routing: chosen.append(routing[2])):
        run(logits, candidate, inputs)
        run(logits, candidate, witness)
    on_inputs, on_witness = (set(experts.flatten().tolist()) for experts in chosen)
    block.experts.down_proj[max(on_witness - on_inputs)].normal_(std=0.15)
    return Case(reference, candidate, correct, inputs, witness, logits)


@register
def olmoe_routes_time_major():
    """The router flattens tokens time first, and the experts flatten them batch first."""
    settings = DECODER | {"num_experts": 4, "num_experts_per_tok": 2}
    reference, candidate, correct = sides("OlmoeForCausalLM", settings)

    def note_rows(block, args):
        block.gate.rows = len(args[0])

    def time_major(router, args):
        tokens = args[0].reshape(router.rows, -1, args[0].shape[-1])
        return (torch.flatten(tokens.transpose(0, 1), 0, 1),)

    for layer in candidate.model.layers:
        layer.mlp.register_forward_pre_hook(note_rows)
        layer.mlp.gate.register_forward_pre_hook(time_major)
    return Case(reference, candidate, correct, text(), text(8, 8), logits)
