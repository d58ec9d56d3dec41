"""How many blocks of a kernel are resident on one SM."""

from .._core import Device

ELEMENT_BYTES, FLOAT_BYTES = 2, 4  # Of half precision and of float32.
ROW_TERM_BYTES = 3 * FLOAT_BYTES  # For each query in the RowTerms of csrc/attention/backward.cuh.
MOST_REGISTERS = 255  # Of a thread.

# From sm_80 on, the driver reserves this much of an SM's shared memory for each resident block.
_RESERVED_BYTES = 1024
# Each of an SM's four schedulers has this many registers for each lane, which its warps share.
_SCHEDULERS, _LANE_REGISTERS = 4, 512


def blocks_by_memory(device: Device, shared_bytes: int) -> int:
    reserved = _RESERVED_BYTES if device.arch >= 80 else 0
    return (device.shared_memory + reserved) // (shared_bytes + reserved)


def blocks_by_registers(warps: int, registers: int = MOST_REGISTERS) -> int:
    return _SCHEDULERS * (_LANE_REGISTERS // min(registers, MOST_REGISTERS)) // warps
