"""Defining an operator in torch.ops.attn_dispatch."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator(name: str, signature: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """torch.library.custom_op would import the compiler at the first call, and slow every later one."""
    name = f"attn_dispatch::{name}"
    tags = [torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag]
    torch.library.define(name, signature, tags=tags)
    torch.library.impl(name, "default", run)
    torch.library.register_fake(name, fake)
