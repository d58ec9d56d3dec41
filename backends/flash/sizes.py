"""Sizes that all of flash's families reckon with."""

from .._core import Call

WIDEST_HEAD = 256  # Whose output one warp holds.
WIDEST_KEY, WIDEST_VALUE = 576, 512  # Of all.
ELEMENT_BYTES = 2
ROW_TERM_BYTES = 12  # Of each query in csrc/attention/backward.cuh's RowTerms.
# What the driver keeps of a multiprocessor's shared memory for each resident block, from sm_80 on.
_RESERVED_BYTES = 1024


def blocks_that_fit(shared_bytes: int, call: Call) -> int:
    reserved = _RESERVED_BYTES if call.device.arch >= 80 else 0
    return (call.device.shared_memory + reserved) // (shared_bytes + reserved)
