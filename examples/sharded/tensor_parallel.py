"""Checks a tensor-parallel Llama against the same model whole. Every rank runs this file."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from pytest_parity import Parity

PLAN = {
    "self_attn.q_proj": ColwiseParallel,
    "self_attn.k_proj": ColwiseParallel,
    "self_attn.v_proj": ColwiseParallel,
    "self_attn.o_proj": RowwiseParallel,
    "mlp.gate_proj": ColwiseParallel,
    "mlp.up_proj": ColwiseParallel,
    "mlp.down_proj": RowwiseParallel,
}


def sharded(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in model.model.layers:
        parallelize_module(layer, mesh, {name: style() for name, style in PLAN.items()})
    return model


def logits(model, tokens):
    return model(tokens, use_cache=False).logits


def check(reference, candidate, tokens, title=""):
    parity = Parity()
    parity.inputs(tokens)
    parity.stage("logits", lambda t: logits(reference, t), lambda t: logits(candidate, t))
    parity.bisect(reference, candidate, ref_call=logits, cand_call=logits)
    if dist.get_rank() == 0:  # every rank has the same report
        print(title + parity.report())
    return all(parity.checks)


def main():
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", os.environ.get("RENDEZVOUS"), rank=rank, world_size=ranks)
    torch.manual_seed(0)  # every rank needs the same reference and the same inputs
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    reference = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)).eval()
    candidate, tokens = sharded(copy.deepcopy(reference)), torch.randint(100, (2, 12))
    ok = check(reference, candidate, tokens)
    if "--fault" in sys.argv:
        if rank == 1:  # its copy of a replicated weight drifts, as when a gradient is not reduced
            candidate.model.layers[1].post_attention_layernorm.weight.data[:8] *= 1.01
        ok = check(reference, candidate, tokens, "\nWith a fault on rank 1:\n\n")
    dist.destroy_process_group()
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
