"""Ring attention: queries stay put while K and V travel round the ranks, in both passes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from .._contract.arguments import Gradients, Options, Tensors
from .._contract.call import accumulator_dtype
from .._contract.errors import UnsupportedError
from .._contract.key_mean import key_mean
from .._contract.layout import empty_dense
from .._contract.saved import STATISTICS
from .._execution.route import Route
from .._execution.route_cache import find_route
from .._selection import settings
from ._blocks import Block, plan_steps
from ._shards import Shards


class Ring:
    """One rank's share of a call. Its blocks are planned first, so that a refusal precedes any transfer."""

    def __init__(self, t: Tensors, options: Options, shards: Shards) -> None:
        self.shards = shards
        self.settings = settings.active_number()
        inputs = t.q, t.k, t.v, t.sinks
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        # Softcap and sinks depend on the scores themselves, and not only on their differences.
        self._centers = training and t.k.itemsize == 2 and not options.softcap and t.sinks is None
        # Training yields the LSE anyway, and asking for it would rule out backends with no gradient for it.
        options = options._replace(needs_grad=training, return_lse=not training)
        k, v = _travelling(t.k), _travelling(t.v)
        self.steps = [
            [self._planned(block, t.q, k, v) for block in blocks] for blocks in plan_steps(t, options, shards)
        ]

    def __call__(self, t: Tensors) -> Tensor:
        with torch._C._DisableAutocast():
            k = t.k - self._shared_mean(t.k.detach()) if self._centers else t.k
            return _ring_attention(self, t.q, k, t.v, t.sinks)

    def _shared_mean(self, k: Tensor) -> Tensor:
        """Return, for each channel, the value nearest to zero among the means of the ranks' keys."""
        mean = key_mean(k)
        extremes = torch.stack([mean, -mean])
        if self.shards.size > 1:
            dist.all_reduce(extremes, dist.ReduceOp.MIN, self.shards.group)
        extremes.clamp_(min=0)
        return (extremes[0] - extremes[1]).to(k.dtype)

    def _planned(self, block: Block, q: Tensor, k: Tensor, v: Tensor) -> Block:
        tensors, options = block.tensors(q, k, v), block.options
        if find_route(tensors, options, self.settings).backward_reads_output:
            options = options._replace(given_results=True)
        else:
            options = options._replace(return_lse=True)
        find_route(tensors, options, self.settings)
        return block._replace(options=options)

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[list[Block], Tensor, Tensor]]:
        """Yield each step's blocks, K and V. The next K and V are in flight while the caller computes."""
        k, v = _travelling(k), _travelling(v)
        for blocks in self.steps[:-1]:
            arrival = pass_on((k, v), self.shards, tag=0)
            yield blocks, k, v
            k, v = arrival()
        yield self.steps[-1], k, v


def _travelling(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous()


def _attend(route: Route, block: Block, tensors: Tensors) -> tuple[Tensor, Tensor, Tensor | None, Route]:
    """Run a block. Its output and LSE are in canonical layout."""
    out, lse, saved, route = route.run(tensors)
    assert lse is not None
    return block.canonical(out), lse[None] if block.packed else lse, saved, route


def _weight(part_lse: Tensor, lse: Tensor) -> Tensor:
    """Return a block's share of each query's softmax, which is none if the query sees no key in it."""
    return (part_lse - lse).exp().masked_fill(part_lse == -torch.inf, 0)[..., None]


def pass_on(tensors: Sequence[Tensor], shards: Shards, tag: int) -> Callable[[], list[Tensor]]:
    """Start sending to the next rank and receiving from the one before. The result waits for what arrives."""
    after, before = (dist.get_global_rank(shards.group, (shards.rank + i) % shards.size) for i in (1, -1))
    received = [torch.empty_like(tensor) for tensor in tensors]
    transfers = [
        dist.P2POp(operation, tensor, peer, shards.group, tag + index)
        for operation, peer, buffers in ((dist.isend, after, tensors), (dist.irecv, before, received))
        for index, tensor in enumerate(buffers)
    ]
    requests = dist.batch_isend_irecv(transfers)

    def arrival() -> list[Tensor]:
        for request in requests:
            request.wait()
        transfers.clear()  # It kept what was being sent alive until now.
        return received

    return arrival


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        wide = accumulator_dtype(q.dtype)
        total = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=wide)
        lse = q.new_full(q.shape[:3], -torch.inf, dtype=wide)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        ctx.ring, ctx.records = ring, []
        for blocks, keys, values in ring.circulate(k, v):
            for block in blocks:
                tensors = block.tensors(q, keys, values)
                route = find_route(tensors, block.options, ring.settings)
                part, part_lse, saved, route = _attend(route, block, tensors)
                if route.own_plan and saved is not None:
                    part, saved = route.own_plan.unrounded(part, saved), saved[:STATISTICS].clone()
                ctx.records.append((route.backend, part_lse, saved))
                so_far = lse[:, :, block.queries]
                so_far.copy_(torch.logaddexp(so_far, part_lse))
                total[:, :, block.queries].lerp_(part.to(wide), _weight(part_lse, so_far))
        out = empty_dense(q, v.shape[3]).copy_(total)
        # Without what rounding took from the output, the rows of dS would not sum to zero.
        residual = total.sub_(out).to(q.dtype) if wide != q.dtype and any(ctx.needs_input_grad) else None
        ctx.save_for_backward(q, k, v, sinks, out, residual, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, residual, lse = ctx.saved_tensors
        with torch.no_grad(), torch._C._DisableAutocast():
            grads = _backward(ctx.ring, iter(ctx.records), q, k, v, out, residual, lse, d_out)
            if sinks is not None:
                shares = (sinks[:, None] - lse).exp().nan_to_num(0.0)
                d_sinks = -(shares * (d_out.to(lse.dtype) * out).sum(-1)).sum((0, 2))
                grads = grads._replace(sinks=d_sinks.to(sinks.dtype))
        tie: Any = _NoSecondDerivative.apply if torch.is_grad_enabled() else lambda grad, *sources: grad
        return None, *[x if x is None else tie(x, out, d_out) for x in (*grads[:3], grads.sinks)]


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to what it depends on. Left untied, it would silently count as a constant."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, *sources: Tensor) -> Tensor:
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise UnsupportedError("the ring has no second derivative; strategy='ulysses' has")


_ring_attention: Callable[..., Tensor] = _RingAttention.apply


def _backward(
    ring: Ring,
    records: Iterator[Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    residual: Tensor | None,
    lse: Tensor,
    d_out: Tensor,
) -> Gradients:
    """The gradients of K and V follow them round one step behind, and so end at their owner."""

    def zeros(like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=lse.dtype)

    d_q, arrival = zeros(q), None
    for blocks, keys, values in ring.circulate(k, v):
        shares = []
        for block in blocks:
            backend, part_lse, saved = next(records)
            tensors, rows = block.tensors(q, keys, values), block.queries
            route = find_route(tensors, block.options._replace(backend=backend), ring.settings)
            d_part = (d_out[:, :, rows] * _weight(part_lse, lse[:, :, rows])).to(q.dtype)
            part, d_lse = route.call.new_output().copy_(out[:, :, rows]), None
            # The whole sequence's output yields the block's share of the gradients, if backward reads it.
            # Otherwise the block's is computed again, and the difference becomes a gradient of the LSE.
            if not route.backward_reads_output:
                route = find_route(tensors, block.options, ring.settings)
                part, part_lse, saved, route = _attend(route, block, tensors)
                d_lse = (d_part * (part.to(lse.dtype) - out[:, :, rows])).sum(-1)
            if residual is not None and (route.own_plan or d_lse is not None):
                missing = (d_part.to(lse.dtype) * residual[:, :, rows]).sum(-1)
                d_lse = -missing if d_lse is None else d_lse - missing
            if block.packed:
                part_lse, d_lse = part_lse[0], None if d_lse is None else d_lse[0]
            grads = route.backward(
                tensors, block.as_given(part), part_lse, saved, block.as_given(d_part), d_lse
            )
            d_q[:, :, rows] += block.canonical(grads.q)
            shares.append((block.keys, block.canonical(grads.k), block.canonical(grads.v)))
        d_k, d_v = (zeros(k), zeros(v)) if arrival is None else arrival()
        for columns, k_share, v_share in shares:
            d_k[:, :, columns] += k_share
            d_v[:, :, columns] += v_share
        arrival = pass_on((d_k, d_v), ring.shards, tag=2)
    assert arrival is not None
    return Gradients(*(grad.to(q.dtype) for grad in (d_q, *arrival())))
