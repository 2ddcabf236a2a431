"""What each of two ranks runs for test_sharding.py. It prints its results as JSON."""

import copy
import json
import logging
import os
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from pytest_parity import Parity
from pytest_parity.errors import UsageError

RANK = int(os.environ["RANK"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.up = nn.Linear(16, 32)  # each rank's share is as wide as the residual stream
        self.act = nn.GELU()
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def plain_shares():
    return {"up": ColwiseParallel(), "down": RowwiseParallel()}


def dtensors():
    return {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}


def shard(block):
    block.down.weight.to_local().data[2] *= 1.01


def replica(block):
    block.norm.weight.data[:4] *= 1.01


def activation(block):
    block.act.approximate = "tanh"


def raising(block):
    block.act.forward = lambda x: 1 / 0


def skipping(block):
    block.forward = lambda x: x


def after_the_last_collective(block):
    block.register_forward_hook(lambda module, args, output: output * 1.001)


# A name, the plan, then the fault with the rank and the block that have it.
CASES = [
    ("correct", plain_shares, None, None, None),
    ("correct with DTensors", dtensors, None, None, None),
    ("shard", plain_shares, shard, 1, 0),
    ("replica on 0", plain_shares, replica, 0, 0),
    ("replica on 1", plain_shares, replica, 1, 0),
    ("activation", plain_shares, activation, 1, 1),
    ("raising", plain_shares, raising, 1, 1),
    ("skipping", plain_shares, skipping, 1, 1),
    ("last", plain_shares, after_the_last_collective, 1, 1),
]


def own_weights(model):
    return [getattr(w, "_local_tensor", w).tolist() for w in model.parameters()]


class InternalErrors(logging.Handler):
    """What the search has logged that it could not try."""

    messages: ClassVar[list[str]] = []

    def emit(self, record):
        if record.exc_info:
            self.messages.append(self.format(record))


def summary(check):
    return {
        "ok": check.ok,
        "places": [finding.candidate for finding in check.findings],
        "judged": sorted({place.candidate for place in check.places}),
        "report": str(check),
        "internal errors": list(InternalErrors.messages),
    }


def main():
    logging.getLogger("pytest_parity").setLevel(logging.DEBUG)
    logging.getLogger("pytest_parity").addHandler(InternalErrors())
    dist.init_process_group("gloo", init_method=os.environ["RENDEZVOUS"], rank=RANK, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    reference, x = Net().eval(), torch.randn(2, 6, 16)
    for weight in reference.parameters():
        weight.data += 0.1 * torch.randn_like(weight)

    def port(plan):
        candidate = copy.deepcopy(reference)
        for block in candidate.blocks:
            parallelize_module(block, mesh, plan())
        return candidate

    results = {}
    for name, plan, fault, rank, block in CASES:
        candidate = port(plan)
        if rank == RANK:
            fault(candidate.blocks[block])
        InternalErrors.messages.clear()
        parity, before = Parity(), own_weights(candidate)
        if name in ("correct", "last", "raising", "skipping"):  # a stage that fails bisects too
            parity.stage("output", reference, candidate, inputs=x)
        parity.bisect(reference, candidate, inputs=x)
        results[name] = {check.kind: summary(check) for check in parity.checks}
        assert own_weights(candidate) == before, f"{name}: the checks left a trace"

    def on_one_rank(x):
        return reference(x) * (1 + RANK)

    try:
        Parity().stage("output", on_one_rank, port(plain_shares), inputs=x)
    except UsageError as error:
        results["other references"] = str(error)
    results["afterwards"] = Parity().stage("output", reference, port(plain_shares), inputs=x).ok
    print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
