"""dK and dV, where a backward pass may split each group of query heads into parts that are summed later."""

from torch import Tensor

from .._core import Blank, Call, Tensors
from ..jit.compiler import Variant
from . import abi
from .params import DTYPE_CODES, ceil_div, row_strides
from .passes import Kernels

_THREADS, _CHUNK_BYTES = 128, 16


class _Side:
    """The gradient of k or of v."""

    def __init__(self, like: Tensor, parts: int) -> None:
        batch, heads, length, width = like.shape
        self.sum = self.parts = Blank.dense(like)
        if parts > 1:
            self.parts = Blank.contiguous((batch, heads * parts, length, width), like.dtype, like.device)
            row_chunks = width * like.element_size() // _CHUNK_BYTES
            self.blocks = ceil_div(batch * heads * length * row_chunks, _THREADS)
            self.pack = abi.packer("SummedSide", strides=row_strides(self.sum.meta()), row_chunks=row_chunks)


class GroupParts:
    """`d_k` and `d_v` are what the main kernel writes. They have `heads` heads."""

    def __init__(self, call: Call, t: Tensors, heads: int) -> None:
        self._parts = parts = heads // call.kv_heads
        self._k, self._v = _Side(t.k, parts), _Side(t.v, parts)
        self.d_k, self.d_v = self._k.parts, self._v.parts
        defines = (("DTYPE", DTYPE_CODES[call.dtype]),)
        summing = Variant("attention/sum_group_splits.cu", _THREADS, 0, defines, starts_early=True)
        # At every size, so that a new length compiles nothing.
        self.variants = {"sum_group_splits": summing} if call.heads > call.kv_heads else {}
        batch, _, rows, _ = t.k.shape
        self._pack = abi.packer(
            "SumGroupSplitsArguments",
            num_splits=parts,
            batch_heads=batch * call.kv_heads,
            heads=call.kv_heads,
            rows=rows,
        )

    def summed(self, loaded: Kernels, d_k: Tensor, d_v: Tensor) -> tuple[Tensor, Tensor]:
        if self._parts == 1:
            return d_k, d_v
        k, v = self._k, self._v
        k_sum, v_sum = k.sum.new(), v.sum.new()
        sides = k.pack(d_k.data_ptr(), k_sum.data_ptr()), v.pack(d_v.data_ptr(), v_sum.data_ptr())
        loaded["sum_group_splits"].launch(k.blocks + v.blocks, self._pack(*sides, k.blocks))
        return k_sum, v_sum
