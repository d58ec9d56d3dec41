"""attention() in standard operators, for torch.onnx.export. The graph holds whole score matrices."""

import sys
from typing import Any

from torch import Tensor

from .._contract.arguments import Options, Tensors
from .._contract.call import accumulator_dtype
from .._contract.errors import UnsupportedError
from .._contract.reference import reference
from .._contract.symbolic import runs_while_tracing


@runs_while_tracing
def is_exporting_to_onnx() -> bool:
    exporter: Any = sys.modules.get("torch.onnx")  # torch imports it on first use.
    return exporter is not None and exporter.is_in_onnx_export()


def in_standard_operators(t: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    if options.dropout_p:
        raise UnsupportedError("attention() with dropout can't be exported to ONNX; call eval() on the model")
    if t.cu_seqlens_q is not None:
        raise UnsupportedError("packed sequences can't be exported to ONNX; pad them, and give kv_lens")
    if options.score_mod or options.mask_mod:
        raise UnsupportedError("score_mod and mask_mod can't be exported to ONNX; give a bias and a mask")
    arguments = options._asdict() | {name: x for name, x in t._asdict().items() if x is not None}
    arguments["padded_if_square"] = bool(options.padded_if_square)
    out, lse = reference(accumulator_dtype(t.q.dtype), **arguments)
    return out.to(t.q.dtype), lse
