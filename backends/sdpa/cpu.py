"""torch's fused CPU kernel. It skips no key but those past a top-left causal bound.

Other calls reach it a chunk of queries at a time, with the keys in reach and an additive mask for the chunk.
"""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .._core import Call, Gradients, Plan, Support, Tensors, unexpanded
from .._known_faults import CPU_KERNEL, TORCH_VERSION, known_faults
from .._spans import Span, spans
from .chunks import chunks

_CHUNKED = ("window", "offset", "empty_rows", "mask", "bias", "alibi", "q_offsets", "kv_starts", "kv_lens")
SUPPORT = Support(
    features=(*_CHUNKED, "causal", "gqa", "lse", "deterministic"),
    backward=True,
    backward_reads_output=True,
    alignment=1,
)

_MASK_ELEMENTS = 2**23  # In one chunk.
_WIDEST_VECTOR = 64  # No CPU's SIMD register holds more scores.

_kernel = torch._scaled_dot_product_flash_attention_for_cpu


def declines(call: Call) -> list[str]:
    reasons = known_faults(CPU_KERNEL, TORCH_VERSION, call)
    if call.training and "bias" in call.features:
        reasons.append("loses the gradient of a row whose bias is finfo.min throughout")
    return reasons


def prepare(call: Call) -> Plan:
    return _WholePlan(call) if call.features.isdisjoint(_CHUNKED) else _ChunkedPlan(call)


@functools.cache
def _hides_nan(kv_len: int, dtype: torch.dtype) -> bool:
    """Tell whether the kernel, given no mask, takes a row of NaN scores for one that sees no key.

    Its scalar maximum drops NaN, so that depends on the CPU's vector width and on torch's version.
    """
    nan = torch.full((1, 1, kv_len, 8), torch.nan, dtype=dtype, device="cpu")
    return not _kernel(nan, nan, nan)[1].isnan().all()


def _forward(
    call: Call, q: Tensor, k: Tensor, v: Tensor, additive: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    kv_len = k.shape[2]
    if additive is None and _hides_nan(min(kv_len, _WIDEST_VECTOR), call.dtype):
        additive = q.new_zeros((1, 1, 1, kv_len), dtype=call.accumulator_dtype)
    return _kernel(q, k, v, 0.0, causal, attn_mask=additive, scale=call.scale)


def _backward(
    call: Call, tensors: tuple[Tensor, ...], additive: Tensor | None, causal: bool = False
) -> tuple[Tensor, ...]:
    """Take the output's gradient, q, k, v, the output and the LSE. Return the gradients of q, k and v."""
    # The kernel sums gradients in the tensors' own dtype, and the contract asks for float32.
    wide = (tensor.to(call.accumulator_dtype) for tensor in tensors)
    grads: tuple[Tensor, ...] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *wide, 0.0, causal, attn_mask=additive, scale=call.scale
    )
    return grads


class _WholePlan(Plan):
    def __init__(self, call: Call) -> None:
        self._call = call
        self._causal = call.right == 0

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        out, lse = _forward(self._call, tensors.q, tensors.k, tensors.v, None, self._causal)
        return out, lse, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        grads = _backward(self._call, (d_out, *tensors[:3], out, lse), None, self._causal)
        return Gradients(*(grad.to(self._call.dtype) for grad in grads))


class _ChunkedPlan(Plan):
    def __init__(self, call: Call) -> None:
        self._call = call

    def forward(self, tensors: Tensors) -> tuple[Tensor, Tensor | None, Tensor | None]:
        call, t = self._call, tensors
        out, lse = call.new_output().zero_(), call.new_lse().fill_(-torch.inf)
        for span in spans(call, t):
            k, v = (span.without_padding(span.of(x)) for x in (t.k, t.v))
            for queries, keys, additive in _chunks(span):
                at = span.rows, slice(None), queries
                part, part_lse = _forward(call, t.q[at], k[:, :, keys], v[:, :, keys], additive)
                # A query that sees no key gets an LSE of 0 from the kernel, or NaN if the query is NaN.
                if additive is not None and not part_lse.abs().min() > 0:
                    keyless = additive.amax(-1) == -torch.inf
                    part.masked_fill_(keyless[..., None], 0)
                    # Backward subtracts the LSE from scores of -inf, and needs it finite.
                    part_lse.masked_fill_(keyless, 0 if call.training else -torch.inf)
                out[at], lse[at] = part, part_lse
        return out, lse, None

    def backward(
        self,
        tensors: Tensors,
        out: Tensor,
        lse: Tensor,
        saved: Tensor | None,
        d_out: Tensor,
        d_lse: Tensor | None,
    ) -> Gradients:
        call, t, wide = self._call, tensors, self._call.accumulator_dtype
        d_q = torch.zeros_like(t.q)
        d_k, d_v = (torch.zeros_like(x, dtype=wide) for x in (t.k, t.v))
        for span in spans(call, t):
            k, v = (span.without_padding(span.of(x)).to(wide) for x in (t.k, t.v))
            for queries, keys, additive in _chunks(span):
                at = span.rows, slice(None), queries
                chunk = d_out[at], t.q[at], k[:, :, keys], v[:, :, keys], out[at], lse[at]
                d_q[at], d_keys, d_values = _backward(call, chunk, additive)
                span.of(d_k)[:, :, keys].add_(d_keys)
                span.of(d_v)[:, :, keys].add_(d_values)
        return Gradients(d_q, d_k.to(call.dtype), d_v.to(call.dtype))


def _chunks(span: Span) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Yield the chunks that reach a key, each with its additive mask."""
    for queries, keys in chunks(span, _MASK_ELEMENTS):
        yield queries, keys, _additive_mask(span, queries, keys)


def _additive_mask(span: Span, queries: slice, keys: slice) -> Tensor | None:
    t, dtype = span.tensors, span.call.accumulator_dtype
    additive = span.alibi(queries, keys)
    if t.bias is not None:
        bias = span.part(unexpanded(t.bias), queries, keys).to(dtype)
        additive = bias if additive is None else additive + bias
    if hidden := span.hidden(queries, keys):
        visible = t.q.new_zeros((1, 1, 1, 1), dtype=dtype) if additive is None else additive
        additive = torch.where(functools.reduce(torch.logical_or, hidden), -torch.inf, visible)
    if additive is None:
        return None
    additive = additive.expand(-1, -1, -1, keys.stop - keys.start)
    return additive if additive.stride(3) == 1 else additive.contiguous()
