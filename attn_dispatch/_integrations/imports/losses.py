"""flash-attn's cross-entropy loss, in ordinary torch operations."""

from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..._contract.validation import reject


def _summed(x: Tensor, group: Any) -> Tensor:
    """Return the sum over the ranks. Each rank gets the gradient of its own term."""
    total = x.detach().clone()
    distributed.all_reduce(total, group=group)
    return total + (x - x.detach())


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the part of it that is the z-loss, in at least float32.

    The ranks of `process_group` hold equal shares of the vocabulary. `precomputed_lse` and `inplace_backward`
    only save work in flash-attn's kernel, and are ignored.
    """
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        shapes = f"{tuple(labels.shape)} with logits of {tuple(logits.shape)}"
        reject("labels", shapes, "shape (rows,), for logits of shape (rows, classes)")
    x = logits.to(torch.promote_types(logits.dtype, torch.float32))
    x = x if logit_scale == 1 else x * logit_scale
    rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
    classes = x.shape[1]
    index = labels.long() - rank * classes
    nearest = index.clamp(0, classes - 1)
    lse = x.logsumexp(1)
    target = torch.where(index == nearest, x.gather(1, nearest[:, None])[:, 0], 0) * (1 - label_smoothing)
    if label_smoothing:
        target = target + x.mean(1) * (label_smoothing / ranks)
    if ranks > 1:
        largest = lse.detach().clone()
        distributed.all_reduce(largest, distributed.ReduceOp.MAX, process_group)
        lse = _summed((lse - largest).exp(), process_group).log() + largest
        target = _summed(target, process_group)
    # A label outside the vocabulary leaves only the smoothing's share.
    known = (labels >= 0) & (labels < ranks * classes)
    z_loss = lse_square_scale * lse.square()
    loss = torch.where(known, lse, label_smoothing * lse) - target + z_loss
    ignored = labels == ignore_index
    return loss.masked_fill(ignored, 0), z_loss.detach().masked_fill(ignored, 0)


class CrossEntropyLoss(nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            reject("reduction", repr(reduction), '"mean", "sum" or "none"')
        self.ignore_index, self.reduction, self.return_z_loss = ignore_index, reduction, return_z_loss
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.inplace_backward = lse_square_scale, inplace_backward
        self.process_group = process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        options = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        loss, z_loss = cross_entropy_loss(input, target, None, *options, process_group=self.process_group)
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss
