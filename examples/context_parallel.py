"""Causal attention over one sequence that is sharded across processes, each on a GPU if there are enough.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

import os

import torch
import torch.distributed as dist

from attn_dispatch import attention
from attn_dispatch.distributed import context_parallel_attention

if "LOCAL_RANK" not in os.environ:
    raise SystemExit(__doc__)
gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
device, dtype = ("cuda", torch.bfloat16) if gpus else ("cpu", torch.float32)
dist.init_process_group("nccl" if gpus else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()


def my_zigzag(x):
    """An early chunk and a late one, so that every rank has the same amount of causal work."""
    chunks = x.chunk(2 * size, dim=2)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim=2)


# Every rank makes the whole sequence here only in order to check its slice.
torch.manual_seed(0)
whole = torch.randn(3, 1, 8, 256 * size, 64).to(device, dtype)
q, k, v = (my_zigzag(t).requires_grad_() for t in whole)

out = context_parallel_attention(q, k, v, causal=True, strategy="ring", sharding="zigzag")
out.sum().backward()

difference = (out.detach() - my_zigzag(attention(*whole, causal=True))).abs().max()
print(f"rank {rank} differs from one process by {difference:.1e}")
dist.destroy_process_group()
