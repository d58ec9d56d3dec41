"""Listed keys on every backend that takes them. test_options.py mixes them with the other options."""

import pytest
import torch

from attn_dispatch._contract.reference import reference

from ..support.cases import F16, F32, key_lists, packed, paged, qkv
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


@pytest.mark.parametrize(("q_len", "run"), [(1, 7), (70, 4), (70, 64), (3, 1000)])
def test_a_run_lists_each_of_its_keys(target, q_len, run):
    arguments = listed(q_len, 300, 0) | {"causal": True}
    runs = key_lists((2, 2, q_len, 3), -(-300 // run))
    keys = (runs[..., None] * run + torch.arange(run)).flatten(3)
    keys[(keys < 0) | (keys >= 300)] = -1
    in_runs = arguments | {"kv_indices": runs, "index_block": run}
    assert torch.equal(reference(F32, **in_runs)[0], reference(F32, **arguments | {"kv_indices": keys})[0])
    target.check(in_runs)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_run_outside_the_sequence_is_no_key(target, dtype):
    arguments = listed(70, 300, 0) | {"kv_indices": key_lists((2, 2, 70, 8), 5), "index_block": 64}
    # Times 64, the last two overflow to 0 in their dtype and in 32 bits.
    wrong = [-2, 5, torch.iinfo(dtype).min, torch.iinfo(dtype).max, 2 ** (8 * dtype.itemsize - 6), 2**26]
    arguments["kv_indices"][..., : len(wrong)] = torch.tensor(wrong)
    with unchecked_indices():
        target.check(arguments | {"kv_indices": arguments["kv_indices"].to(dtype)})
