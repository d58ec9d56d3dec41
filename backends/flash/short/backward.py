"""The backward pass for many short sequences: one kernel, with no scratch space."""

import math

import torch
from torch import Tensor

from ..._core import Blank, Call, Gradients, Tensors, empty_dense
from ...jit.compiler import Variant
from ...kernels import abi
from ...kernels.params import address, row_strides
from ...kernels.passes import Kernels, Results
from .blocks import DEPTH_MULTIPLE, BiasPlanes, backward_block, bias_planes, by_keys_block, padded_length

_LONGEST_RUN = 8  # Of the elements that a thread stores at once.
# The fields of `Gradients` that only passes with several kernels need.
_UNUSED = ("lse", "row_terms", "d_q_sums", "d_sinks", "turns", "d_captured", "query_tiles", "row_groups")


def by_queries(call: Call, t: Tensors) -> "ShortBackward":
    block, planes = backward_block(call, t), bias_planes(call, t)
    run = math.gcd(call.kv_len, _LONGEST_RUN) if planes == BiasPlanes.BY_ITEM else 1
    own = (("BIAS_GRADIENT", int(planes)), ("BIAS_GRADIENT_RUN", run))
    variant = block.variant("short/backward.cu", call, t, own)
    return ShortBackward(call, t, variant, block.grid(call, t), reads_output=False)


def by_keys(call: Call, t: Tensors) -> "ShortBackward":
    block = by_keys_block(call)
    own = (("BLOCK_QUERIES", padded_length(call)), ("DEPTH_MULTIPLE", DEPTH_MULTIPLE))
    variant = block.variant("short/backward_by_keys.cu", call, t, own)
    return ShortBackward(call, t, variant, block.grid(call, t), reads_output=True)


class ShortBackward:
    def __init__(self, call: Call, t: Tensors, variant: Variant, blocks: int, *, reads_output: bool) -> None:
        self.variants, self._blocks, self.reads_output = {"backward": variant}, blocks, reads_output
        planes = bias_planes(call, t)
        self._group = call.heads // call.kv_heads
        self._d_q, self._d_k, self._d_v = (
            Blank.dense(t.q),
            _by_query_head(call, t.k),
            _by_query_head(call, t.v),
        )
        self._d_bias = None
        if t.bias is not None and planes == BiasPlanes.BY_ITEM:
            self._d_bias = Blank.contiguous(t.bias.shape, t.bias.dtype, call.torch_device)
        elif planes == BiasPlanes.BY_BLOCK:
            shape = (self._blocks // call.heads, call.heads, call.q_len, call.kv_len)
            self._d_bias = Blank.contiguous(shape, torch.float32, call.torch_device)
        self._pack = abi.packer(
            "Gradients",
            **dict.fromkeys(_UNUSED, 0),
            d_q_strides=row_strides(self._d_q.meta()),
            d_k_strides=row_strides(self._d_k.meta()),
            d_v_strides=row_strides(self._d_v.meta()),
        )

    def run(self, loaded: Kernels, tensors: Tensors, params: bytes, results: Results) -> Gradients:
        d_q, d_k, d_v = self._d_q.new(), self._d_k.new(), self._d_v.new()
        d_bias = self._d_bias.new() if self._d_bias else None
        gradients = self._pack(
            out=results.out.data_ptr(),
            d_out=results.d_out.data_ptr(),
            d_lse=address(results.d_lse),
            saved=results.saved,
            d_q=d_q.data_ptr(),
            d_k=d_k.data_ptr(),
            d_v=d_v.data_ptr(),
            out_strides=row_strides(results.out),
            d_out_strides=row_strides(results.d_out),
        )
        loaded["backward"].launch(
            self._blocks, abi.ShortBackwardArguments(params, gradients, address(d_bias))
        )
        if self._group > 1:
            d_k = torch.sum(d_k.unflatten(1, (-1, self._group)), 2, out=empty_dense(tensors.k))
            d_v = torch.sum(d_v.unflatten(1, (-1, self._group)), 2, out=empty_dense(tensors.v))
        if d_bias is not None and tensors.bias is not None:
            d_bias = d_bias.sum_to_size(tensors.bias.shape)
        return Gradients(d_q, d_k, d_v, d_bias, None)


def _by_query_head(call: Call, like: Tensor) -> Blank:
    if call.heads == call.kv_heads:
        return Blank.dense(like)
    return Blank.contiguous((call.batch, call.heads, *like.shape[2:]), like.dtype, like.device)
