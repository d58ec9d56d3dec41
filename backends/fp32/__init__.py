"""`fp32`: our own kernels for float32, and for GPUs whose half precision is slow or has no tensor cores."""

import torch

from .._core import Call, Device, Support, Tensors
from ..kernels.backend import KernelBackend, Ranking
from ..kernels.family import CACHES, GENERAL
from ..kernels.params import MAX_DECODED_QUERIES
from .backward import Fp32Backward
from .decode import Fp32Decode
from .forward import Fp32Forward
from .tf32.backward import Tf32Backward
from .tf32.forward import Tf32Forward

_SUPPORT = Support(
    devices=("cuda",),
    min_arch=60,
    dtypes=(torch.float16, torch.bfloat16, torch.float32),
    max_head_dim=512,
    features=GENERAL | CACHES,
    backward=True,
    backward_reads_output=True,
    alignment=16,
)
# These run TF32 at over 7 times their float32 rate. On the others, three products use up what it gains.
_FAST_TF32 = (80, 90, 100, 103)
# Up to here a TF32 tile would be mostly empty, and the decoding kernel reads keys at the speed of memory.
_DECODED_QUERIES = 4


def _tf32(call: Call, t: Tensors) -> str | None:
    if call.device.arch not in _FAST_TF32:
        return "needs the TF32 rate of an A100, an H100 or a B200"
    return (
        f"is for over {_DECODED_QUERIES} queries"
        if call.q_len <= _DECODED_QUERIES and not (call.training or call.dropout_p)
        else None
    )


def _decode(call: Call, t: Tensors) -> str | None:
    return f"is for up to {MAX_DECODED_QUERIES} queries" if call.q_len > MAX_DECODED_QUERIES else None


class Fp32Backend(KernelBackend):
    name = "fp32"
    forward = Ranking({Tf32Forward: _tf32, Fp32Decode: _decode, Fp32Forward: None})
    backward = Ranking({Tf32Backward: _tf32, Fp32Backward: None})

    def support(self, device: Device) -> Support:
        return _SUPPORT


BACKEND = Fp32Backend()
