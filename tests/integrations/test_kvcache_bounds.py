"""flash_attn_with_kvcache writes only where a row's indices really point."""

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch
from attn_dispatch import InputError
from attn_dispatch.compat import flash_attn_with_kvcache

from ..support.unchecked import unchecked_indices

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PAGES, PAGE_SIZE = 3, 16
SKIP = None

# Options for two rows of two new tokens, and the (page, slot) that each of the four tokens goes to.
PADDED = {
    "block_table": ({"block_table": [[0], [-1]], "cache_seqlens": [5, 0]}, [(0, 5), (0, 6), SKIP, SKIP]),
    "beside a write to the first slot": (
        {"block_table": [[-1], [0]], "cache_seqlens": [0, 0]},
        [SKIP, SKIP, (0, 0), (0, 1)],
    ),
    "stale length": ({"cache_batch_idx": [-2, 2], "cache_seqlens": [16, 3]}, [SKIP, SKIP, (2, 3), (2, 4)]),
    "every row": ({"cache_batch_idx": [-1, -1], "cache_seqlens": [0, -1]}, [SKIP] * 4),
    "no next page": (
        {"block_table": [[1, -1], [-1, -1]], "cache_seqlens": [15, 0]},
        [(1, 15), SKIP, SKIP, SKIP],
    ),
}
WRONG = {
    "full row": ({"cache_seqlens": [16, 15]}, [SKIP, SKIP, (1, 15), SKIP]),
    "full table": ({"block_table": [[2], [0]], "cache_seqlens": [15, 16]}, [(2, 15), SKIP, SKIP, SKIP]),
    "negative length": ({"cache_seqlens": [-1, 2]}, [SKIP, SKIP, (1, 2), (1, 3)]),
    "wild lengths": ({"cache_seqlens": [2**31 - 1, -(2**31)]}, [SKIP] * 4),
    "page past the pool": (
        {"block_table": [[3], [2]], "cache_seqlens": [0, 0]},
        [SKIP, SKIP, (2, 0), (2, 1)],
    ),
    "row past the pool": ({"cache_batch_idx": [1, 9], "cache_seqlens": [0, 0]}, [(1, 0), (1, 1), SKIP, SKIP]),
    "past the rotary table": ({"cache_seqlens": [3, -9], "rotary": 4}, [(0, 3), SKIP, SKIP, SKIP]),
}


class Append:
    def __init__(self, options, places, device):
        dtype = torch.float32 if device == "cpu" else torch.float16
        self.caches = torch.randn(2, PAGES, PAGE_SIZE, 2, 64).to(device, dtype)
        self.q, *self.new = torch.randn(3, 2, 2, 2, 64).to(device, dtype)
        self.options = {
            name: torch.tensor(x, dtype=torch.int32, device=device) for name, x in options.items()
        }
        if self.options.pop("rotary", None) is not None:
            angles = self.q.new_zeros(options["rotary"], 8)
            self.options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        self.before, self.expected = self.caches.clone(), self.caches.clone()
        for token, place in enumerate(places):
            if place is not SKIP:
                self.expected[:, place[0], place[1]] = torch.stack(self.new).flatten(1, 2)[:, token]

    def __call__(self, function=flash_attn_with_kvcache):
        return function(self.q, *self.caches, *self.new, **self.options, causal=True, return_softmax_lse=True)


@pytest.mark.parametrize("case", PADDED)
@pytest.mark.parametrize("check_inputs", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_padding_writes_nothing_and_gets_zeros(case, check_inputs, device):
    options, places = PADDED[case]
    append = Append(options, places, device)
    with attn_dispatch.configure(check_inputs=check_inputs):
        out, lse = append()
    assert torch.equal(append.caches, append.expected)
    for row in range(2):
        if places[2 * row] is SKIP:
            assert not out[row].any()
            assert lse[row].isneginf().all()
        else:
            page, slot = places[2 * row]
            k, v = append.expected[:, page, None, : slot + 1].cpu().float()
            first = attn_dispatch.attention(append.q[row, None, :1].cpu().float(), k, v, layout="bshd")
            assert_close(out[row, None, :1].cpu().float(), first, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("case", WRONG)
@pytest.mark.parametrize("device", DEVICES)
def test_wrong_indices_that_can_be_read_raise_before_any_write(case, device):
    append = Append(*WRONG[case], device)
    with (
        attn_dispatch.configure(check_inputs=device == "cuda"),
        pytest.raises(InputError, match=next(iter(WRONG[case][0])) if "pool" in case else "cache_seqlens"),
    ):
        append()
    assert torch.equal(append.caches, append.before)


@pytest.mark.parametrize("case", WRONG)
def test_wrong_indices_that_cannot_be_read_are_skipped(case):
    append = Append(*WRONG[case], "cpu")
    with unchecked_indices():
        append()
    assert torch.equal(append.caches, append.expected)


@pytest.mark.parametrize("case", ["full row", "full table", "past the rotary table"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_row_that_loses_new_tokens_gets_nan(case, device):
    with unchecked_indices():
        out, _ = Append(*WRONG[case], device)()
    assert out[0].isnan().all()


@pytest.mark.parametrize(
    "case", ["full row", "negative length", "past the rotary table", "row past the pool"]
)
def test_a_graph_on_the_cpu_raises_before_any_write(case):
    torch.compiler.reset()
    append = Append(*WRONG[case], "cpu")
    with pytest.raises(InputError, match="cache_batch_idx" if "pool" in case else "cache_seqlens"):
        append(torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"))
    assert torch.equal(append.caches, append.before)


@pytest.mark.parametrize("case", ["block_table", "full row", "past the rotary table"])
@pytest.mark.parametrize("device", DEVICES)
def test_compiled(case, device):
    torch.compiler.reset()
    append = Append(*(PADDED | WRONG)[case], device)
    with unchecked_indices():
        append(torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager"))
    assert torch.equal(append.caches, append.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", PADDED | WRONG)
def test_a_gpu_skips_without_waiting_and_in_a_graph(case):
    append = Append(*(PADDED | WRONG)[case], "cuda")
    append()
    torch.cuda.set_sync_debug_mode("error")
    try:
        append()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(append.caches, append.expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        append()
    append.caches.copy_(append.before)
    graph.replay()
    assert torch.equal(append.caches, append.expected)


def test_a_table_of_floats_is_refused_before_any_write():
    append = Append(*PADDED["block_table"], "cpu")
    append.options["block_table"] = append.options["block_table"].float()
    with pytest.raises(InputError, match="block_table: expected int32 or int64"):
        append()
    assert torch.equal(append.caches, append.before)
