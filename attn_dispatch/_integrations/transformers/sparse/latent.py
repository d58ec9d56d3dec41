"""DeepSeek-V3.2 and GLM-5: all heads read one latent, with its projection absorbed into q and the output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .kind import KNOWN, Attended, Kind, is_unaltered


class Latent(Kind):
    def obstacle(self) -> str | None:
        if type(self._layer).expand_kv not in KNOWN or "expand_kv" in self._layer.__dict__:
            return "it has another expand_kv()"
        if not can_absorb(self._layer.kv_b_proj):
            return "its kv_b_proj may be more than a product with one matrix"
        return super().obstacle()

    def run(self, forward: Callable[..., Any]) -> Any:
        out, weights, *shared = super().run(forward)  # Some hand their lists to the next layer.
        return out, weights, *[None if lists is None else self._lists for lists in shared]

    def expand_kv(self, compressed: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        keys = torch.cat([compressed, rotary], 3) if rotary.shape[3] else compressed
        return keys, keys[..., : compressed.shape[3]]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], weighed: bool) -> Attended:
        matrices = matrix_of(self._layer.kv_b_proj, v).unflatten(0, (q.shape[2], -1))
        to_keys, to_values = matrices.split([self._layer.qk_nope_head_dim, self._layer.v_head_dim], 1)
        q = _absorb(q, to_keys)
        k = k.to(q.dtype)  # Autocast would cast the keys and their view apart.
        out, weights = super().attend(q, k, k[..., : v.shape[3]], options, weighed)
        return _by_head(out, to_values.mT), weights


def can_absorb(projection: Any) -> bool:
    """Tell whether a module is sure to multiply every token by one matrix, which matrix_of() can find."""
    kind = type(projection)
    if not is_unaltered(projection):
        return False
    if kind.__module__ == "peft.tuners.lora.layer" and kind.__name__ == "Linear":
        drops = projection.training and any(getattr(x, "p", 0) for x in projection.lora_dropout.values())
        varies = getattr(projection, "lora_variant", True) or any(projection.lora_bias.values())
        return (
            not (drops or varies)
            and type(projection.base_layer) is nn.Linear
            and can_absorb(projection.base_layer)
        )
    if kind is not nn.Linear and not (_is_fp8(projection) and not projection.weight.is_meta):
        return False
    # FSDP gives plain tensors for parameters, and tensor parallelism a subclass.
    return projection.bias is None and type(projection.weight) in (nn.Parameter, Tensor)


def _is_fp8(projection: Any) -> bool:
    kind = type(projection)
    ours = kind.__module__ == "transformers.integrations.finegrained_fp8" and kind.__name__ == "FP8Linear"
    return ours and projection.weight.element_size() == 1


def matrix_of(projection: Any, latent: Tensor) -> Tensor:
    """Return the matrix, (outputs, inputs), with which a module that can be absorbed multiplies `latent`."""
    if _is_fp8(projection):
        weight, scale = projection.weight.float(), projection.weight_scale_inv.float()
        for axis, size in enumerate(projection.block_size or ()):
            scale = scale.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
        matrix: Tensor = (weight * scale).to(latent.dtype)
    elif type(projection) is nn.Linear and not hasattr(projection, "_hf_hook"):
        matrix = projection.weight
    else:  # An adapter adds to the weight, or the weight is on this device only during a call.
        matrix = projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).T
    return matrix


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply (B, S, H, m) by a matrix for each head, (H, m, n)."""
    return (x.flatten(0, 1).transpose(0, 1) @ matrices).transpose(0, 1).view(*x.shape[:3], -1)


def _absorb(q: Tensor, to_keys: Tensor) -> Tensor:
    """Bring (B, S, H, D) queries into the latent's space. Their last, rotary columns stay as they are."""
    heads, width, rank = to_keys.shape
    rotary = q.shape[3] - width
    if q.shape[0] * q.shape[1] < rank:
        return torch.cat([_by_head(q[..., :width], to_keys), q[..., width:]], 3)
    # With more tokens than that, widening the matrices moves fewer bytes than joining the results.
    passes = torch.eye(rank + rotary, dtype=to_keys.dtype, device=q.device)[rank:].expand(heads, -1, -1)
    return _by_head(q, torch.cat([nn.functional.pad(to_keys, (0, rotary)), passes], 1))
