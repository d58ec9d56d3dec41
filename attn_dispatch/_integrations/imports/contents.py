"""The names in each stand-in module."""

from types import ModuleType
from typing import Any

import torch

from ... import compat
from ...compat import _masks, _sage
from . import dense, extension, flash_attn_3, losses, norms, padding, passes, rotary, xformers_ops
from .finder import EMPTY
from .hub_variants import as_in_vllm, required_first
from .rearrange import rearrange


def _from(module: ModuleType, prefix: str | tuple[str, ...] = "") -> dict[str, Any]:
    """Return the public functions and classes that a module or package defines."""
    public = {name: x for name, x in vars(module).items() if name.startswith(prefix) and name[0] != "_"}
    home = f"{module.__name__}."
    return {name: x for name, x in public.items() if f"{getattr(x, '__module__', '')}.".startswith(home)}


def _named(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _kernel_names(name: str, *dtypes: torch.dtype) -> dict[str, Any]:
    facts = {"NAME": name, "SUPPORTED_DTYPES": set(dtypes), "__module__": f"xformers.ops.fmha.{name}"}
    bases = {"FwOp": xformers_ops.AttentionFwOpBase, "BwOp": xformers_ops.AttentionBwOpBase}
    return {title: type(title, (base,), facts) for title, base in bases.items()}


_FLASH_ATTN = _from(compat, "flash_attn_")
_FLASH_ATTN_3 = _from(flash_attn_3) | _named(flash_attn_3, "_flash_attn_forward _flash_attn_backward")
_PASSES = {
    f"{wrapped}_{name}": function
    for name, function in _from(passes, "flash_attn_").items()
    for wrapped in ("", "_wrapped")
}
_MASKS = {"AttentionBias": _masks.Bias, **_from(compat, ("Block", "Local", "Lower"))}

_CUTLASS = _kernel_names("cutlass", torch.float32, torch.float16, torch.bfloat16)
_FLASH = _kernel_names("flash", torch.float16, torch.bfloat16)
_OP_TYPES = _from(xformers_ops, "Attention") | _named(xformers_ops, "AttentionOp")
_FMHA = {
    **_MASKS,
    **_OP_TYPES,
    **_from(compat, "memory_efficient_attention"),
    "memory_efficient_attention_backward": passes.memory_efficient_attention_backward,
    "MemoryEfficientAttentionCutlassOp": (_CUTLASS["FwOp"], _CUTLASS["BwOp"]),
    "MemoryEfficientAttentionCutlassFwdFlashBwOp": (_CUTLASS["FwOp"], _FLASH["BwOp"]),
    "MemoryEfficientAttentionFlashAttentionOp": (_FLASH["FwOp"], _FLASH["BwOp"]),
}
_SAGE_KERNELS = ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")
_SAGE = {
    "sageattn": compat.sageattn,
    "sageattn_varlen": _sage.sageattn_varlen,
    **{f"sageattn_qk_int8_pv_{kernel}": _sage.sageattn_by_kernel for kernel in _SAGE_KERNELS},
}

MODULES: dict[str, dict[str, Any]] = {
    "flash_attn": _FLASH_ATTN,
    "flash_attn.bert_padding": _from(padding) | {"rearrange": rearrange},
    "flash_attn.flash_attn_interface": _FLASH_ATTN | _PASSES,
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": _from(rotary),
    "flash_attn.losses": {},
    "flash_attn.losses.cross_entropy": _from(losses),
    "flash_attn.ops": {},
    "flash_attn.ops.activations": _named(dense, "swiglu gelu_fwd bias_gelu sqrelu_fwd")
    | {"swiglu_fwd": dense.swiglu, "fast_gelu_impl": dense.gelu_fwd, "bias_gelu_impl": dense.bias_gelu},
    "flash_attn.ops.fused_dense": _named(dense, "FusedDense FusedMLP fused_dense_func fused_mlp_func"),
    "flash_attn.ops.layer_norm": _named(norms, "DropoutAddLayerNorm dropout_add_layer_norm layer_norm"),
    "flash_attn.ops.rms_norm": _named(norms, "DropoutAddRMSNorm RMSNorm dropout_add_rms_norm rms_norm"),
    "flash_attn.ops.triton": {},
    "flash_attn.ops.triton.cross_entropy": _named(losses, "cross_entropy_loss"),
    "flash_attn.ops.triton.layer_norm": _named(norms, "layer_norm_fn rms_norm_fn")
    | {"RMSNorm": norms.TritonRMSNorm},
    "flash_attn.ops.triton.rotary": {"apply_rotary": rotary.apply_rotary},
    "flash_attn_2_cuda": _from(extension),
    "flash_attn_interface": _FLASH_ATTN_3,
    "flash_attn_3": {},
    "flash_attn_3.flash_attn_interface": _FLASH_ATTN_3,
    "sageattention": _SAGE,
    "sageattention.core": _SAGE,
    "xformers": {},
    "xformers.ops": _FMHA | _from(xformers_ops),
    "xformers.ops.fmha": _FMHA,
    "xformers.ops.fmha.attn_bias": _MASKS,
    "xformers.ops.fmha.common": _OP_TYPES,
    "xformers.ops.fmha.cutlass": _CUTLASS,
    "xformers.ops.fmha.flash": _FLASH,
    **{name: {} for name in EMPTY},
}

_HUB_EXTENSION = _from(extension) | {
    "varlen_fwd": required_first(extension.varlen_fwd, "q k v cu_seqlens_q cu_seqlens_k"),
    "varlen_bwd": required_first(
        extension.varlen_bwd, "dout q k v out softmax_lse cu_seqlens_q cu_seqlens_k"
    ),
}
_VLLM = _from(flash_attn_3, ("flash_attn_", "get_")) | {
    name: as_in_vllm(getattr(flash_attn_3, name))
    for name in ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")
}
# The kernels of Hugging Face's hub: the names in each, and those in its module flash_attn_interface.
HUB: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "flash_attn2": (_FLASH_ATTN | _HUB_EXTENSION, MODULES["flash_attn.flash_attn_interface"]),
    "flash_attn3": (_FLASH_ATTN_3, _FLASH_ATTN_3),
    "vllm_flash_attn3": (_VLLM, _VLLM),
}
