"""Listed keys on every backend that takes them. test_options.py mixes them with the other options."""

import pytest
import torch

from ..support.cases import F16, key_lists, packed, paged, qkv
from ..support.unchecked import unchecked_indices

SIZES = [(1, 900, 40), (70, 90, 50), (70, 900, 3)]  # Queries, keys, and the length of a list.


def listed(q_len, kv_len, count, grad=True):
    arguments = qkv(2, 4, q_len, kv_len, kv_heads=2, dtype=F16, grad=grad and q_len > 1)
    return arguments | {"kv_indices": key_lists((2, 2, q_len, count), kv_len)}


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_a_key_that_no_query_lists_may_be_nan(target, sizes):
    arguments = listed(*sizes)
    indices, last = arguments["kv_indices"], sizes[1] - 1
    # Among them are the first and the last, where a clamped index lands.
    indices.masked_fill_((indices % 3 == 0) | (indices == last), -1)
    for name in "kv":
        arguments[name].data[:, :, [*range(0, last, 3), last]] = torch.nan
    assert all(result.isfinite().all() for result in target.check(arguments).values())


@pytest.mark.parametrize("form", ["dense", "paged", "packed"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_index_outside_the_sequence_is_no_key(target, form, dtype):
    arguments = listed(2, 320, 20, grad=False)
    if form == "paged":
        arguments |= paged(arguments["k"], arguments["v"], torch.tensor([320, 100]), 16)
    if form == "packed":
        arguments = packed([2, 3], [320, 320], dtype=F16, grad=False) | {
            "kv_indices": key_lists((1, 5, 20), 320)
        }
    wrong = [
        -2,
        320,
        321,
        torch.iinfo(dtype).min,
        torch.iinfo(dtype).max,
        2**30 if dtype.itemsize == 4 else 2**32,
    ]
    arguments["kv_indices"][..., : len(wrong)] = torch.tensor(wrong)
    with unchecked_indices():
        target.check(arguments | {"kv_indices": arguments["kv_indices"].to(dtype)})


def test_empty_lists(target):
    results = target.check(listed(5, 9, 0) | {"return_lse": True})
    assert not results["out"].any()
    assert (results["lse"] == -torch.inf).all()


def test_lists_with_any_strides(target):
    arguments = listed(3, 300, 24, grad=False)
    indices = arguments["kv_indices"]
    for view in (indices[..., ::2], indices.mT.contiguous().mT, indices[:1, :1, :1].expand(2, 2, 3, 24)):
        target.check(arguments | {"kv_indices": view})
