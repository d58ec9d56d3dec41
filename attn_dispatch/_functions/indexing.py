"""Indexing of captured tensors and of vectors."""

from typing import Any

import torch
from torch import Tensor

from .._contract.expression import ARGUMENT_TYPES
from .tape import FIRST_STEP, Tape
from .values import Row, Value, compute, constant, content_of, load, unrolled, view_of

_SLICES = {slice, type(Ellipsis)}


def getitem(tape: Tape, x: Any, index: Any) -> Value:
    given = list(index) if isinstance(index, tuple) else [index]
    if isinstance(x, Tensor) and x.dim() == len(given) and _SLICES.isdisjoint(map(type, given)):
        step = f"load {tape.slot(x)}"  # The usual case, which every call pays for, makes no Row.
        for each, size in zip(given, x.shape):  # noqa: B905 (a strict zip is slower)
            step += f" {_index(tape, each, size)}"
        return Value(tape, tape.add(step))
    content = content_of(tape, x)
    rank = content.indices.count(None) if isinstance(content, Row) else int(isinstance(content, list))
    dots = [place for place, each in enumerate(given) if each is Ellipsis]
    if dots:
        given[dots[0] : dots[0] + 1] = [slice(None)] * (rank + 1 - len(given))
    if len(given) > rank:
        tape.fail(f"expected at most {rank} indices into a tensor of that rank, got {len(given)}")
    parts = [each for each in given if isinstance(each, slice) and each != slice(None)]
    if isinstance(content, Row):
        pairs = zip(given, x.shape, strict=False)
        places = iter([None if isinstance(each, slice) else _index(tape, each, size) for each, size in pairs])
        indices = tuple([next(places, None) if old is None else old for old in content.indices])
        content = Row(content.slot, indices, content.is_detached)
        result = Value(tape, content if None in indices else load(tape, content))
    elif isinstance(content, list) and given and not isinstance(given[0], slice):
        result = _component(tape, content, given[0])
    else:
        result = Value(tape, content)
    if parts:
        result = Value(tape, unrolled(tape, result, parts[0]))
        if not result.content:
            tape.fail("expected a slice with at least one element")
    # As under vmap, a traced index makes a copy.
    return result if any(isinstance(each, Value) for each in given) else view_of(x, result)


def _index(tape: Tape, index: Any, size: Any) -> int:
    """Return an index's place. Loads clamp, so refuse here one that is sure to leave an axis of this size."""
    place = index.content if isinstance(index, Value) and index.tape is tape else None
    place = place if type(place) is int else unrolled(tape, index)
    if isinstance(place, list):
        tape.fail("expected scalars as indices, got a vector")
    end = tape.ends[place] if place < FIRST_STEP else max(index + 1, -index) if type(index) is int else None
    if type(end) is int and type(size) is int and 1 < size < end:  # An axis of size 1 broadcasts.
        got = f"`{list(ARGUMENT_TYPES)[place]}`, which reaches {end - 1}" if place < FIRST_STEP else index
        tape.fail(f"expected an index into an axis of size {size}, got {got}")
    return place


def _component(tape: Tape, places: list[int], index: Any) -> Value:
    count = len(places)
    if type(index) is int and -count <= index < count:
        return Value(tape, places[index])
    index, result = Value(tape, _index(tape, index, count)), Value(tape, places[0])
    if index.dtype != torch.int64:
        tape.fail(f"expected ints as indices, got {index.dtype}")
    is_negative = compute(tape, "lt", index, constant(tape, 0))
    index = compute(tape, "where", is_negative, compute(tape, "add", index, constant(tape, count)), index)
    for number, place in enumerate(places[1:], 1):
        result = compute(
            tape, "where", compute(tape, "ge", index, constant(tape, number)), Value(tape, place), result
        )
    return result
