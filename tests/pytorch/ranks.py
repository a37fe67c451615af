"""One of two gloo processes: `python -m tests.pytorch.ranks RANK FOLDER`.

It runs each kind of parallelism through fuser, and saves what it got in the folder.
"""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from tests.pytorch.comparing import Compiled

WORLD = 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.gate, self.up = nn.Linear(256, 512), nn.Linear(256, 512)
        self.down = nn.Linear(512, 256)

    def forward(self, x):
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def problem():
    """The same model and batch in every process."""
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()), torch.randn(4, 6, 256)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, forward, x, share=1.0):
    """Three steps of gradient descent, since DDP regroups its buckets after the first."""
    for _ in range(3):
        model.zero_grad()
        y = forward(x)
        (y.square().mean() * 16 * share).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    gradients = {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
    return {"output": y.detach(), "gradients": gradients}


def data_parallel(model, x):
    # Buckets this small make Dynamo split the graph, as it does for a large model.
    compiled = Compiled(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
    return compiled, train(model, compiled, x.chunk(WORLD)[dist.get_rank()])


def tensor_parallel(model, x):
    mesh = init_device_mesh("cpu", (WORLD,))
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    for block in model:
        parallelize_module(block, mesh, plan)
    compiled = Compiled(model, fullgraph=True)
    return compiled, train(model, compiled, x)


def sequence_parallel(model, x):
    """Norms and residuals see half of the tokens, and the activations stay DTensors."""
    mesh = init_device_mesh("cpu", (WORLD,))
    column = ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
    row = RowwiseParallel(output_layouts=Shard(1))
    plan = {"norm": SequenceParallel(), "gate": column, "up": column, "down": row}
    for block in model:
        parallelize_module(block, mesh, plan)
    compiled = Compiled(model, fullgraph=True)
    return compiled, train(model, compiled, x.chunk(WORLD, 1)[dist.get_rank()], 1 / WORLD)


def summary(report):
    return {
        "graphs": len(report.forward.graphs),
        "left": list(report.left),
        "regions": [(list(x.ops), x.kernels) for x in report.regions],
    }


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=WORLD,
        timeout=datetime.timedelta(minutes=3),
    )
    results = {}
    for run in (data_parallel, tensor_parallel, sequence_parallel):
        torch.compiler.reset()
        compiled, result = run(*problem())
        results[run.__name__] = result | summary(compiled.report)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
