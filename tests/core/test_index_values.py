"""Index tensors on the CPU are checked under the default settings."""

import pytest
import torch
from torch.testing import assert_close

from attn_dispatch import InputError, append_kv, attention, attention_weights

TOKENS, ROWS = torch.randn(7, 2, 8), torch.randn(2, 2, 4, 8)
BOUNDS, TABLE = [0, 3, 7], [[0], [1]]
# The queries, valid index tensors, and a wrong value for the first of those.
CALLS = {
    "cu_seqlens_q": (TOKENS, {"cu_seqlens_q": [0, 7], "cu_seqlens_k": [0, 7]}, [3, 7]),
    "cu_seqlens_k": (TOKENS, {"cu_seqlens_k": BOUNDS, "cu_seqlens_q": BOUNDS}, [0, 5, 4]),
    "kv_lens": (ROWS, {"kv_lens": [4, 2]}, [5, 2]),
    "kv_starts": (ROWS, {"kv_starts": [1, 2]}, [-1, 2]),
    "block_table": (ROWS, {"block_table": TABLE, "kv_lens": [4, 2]}, [[0], [2]]),
    "kv_indices": (ROWS[:1, :, :2], {"kv_indices": [[[[0, 1], [1, -1]]]]}, [[[[0, 1], [1, 1]]]]),
}


def attend(x, indices):
    return attention(x, x, x, **indices)


def weigh(x, indices):
    return attention_weights(x, x, **indices)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("way", ["eager", "compiled", "weights"])
def test_a_wrong_value_is_named_after_a_right_one_has_run(name, way):
    x, lists, wrong = CALLS[name]
    function = {"eager": attend, "compiled": compiled(attend), "weights": weigh}[way]
    indices = {key: torch.tensor(values) for key, values in lists.items()}
    function(x, indices)
    with pytest.raises(InputError, match=f"^{name}: "):
        function(x, indices | {name: torch.tensor(wrong)})


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (2, 1)}], ids=str)
def test_a_max_seqlen_that_is_too_small_changes_nothing(options):
    x = torch.randn(640, 2, 8, requires_grad=True)
    options = options | dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 40, 640]))
    outs = [attention(x, x, x, max_seqlen_q=hint, max_seqlen_k=hint, **options) for hint in (16, 600)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


def test_pages_behind_the_window_may_be_freed():
    q, pages = torch.randn(1, 2, 1, 8), torch.randn(2, 2, 4, 8)
    cache = {"kv_lens": torch.tensor([8]), "block_table": torch.tensor([[-1, 1]])}
    assert_close(attention(q, pages, pages, window=(3, 0), **cache), attention(q, pages[1:], pages[1:]))
    with pytest.raises(InputError, match="block_table"):
        attention(q, pages, pages, window=(4, 0), **cache)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("name", "wrong"), [("kv_lens", [3, 5]), ("cu_seqlens", [3, 5, 7]), ("block_table", [[0], [2]])]
)
def test_append_kv_writes_nothing(wrap, name, wrong):
    lists = {"kv_lens": [3, 4], "cu_seqlens": BOUNDS, "block_table": TABLE, name: wrong}
    k_cache, v_cache = torch.zeros_like(ROWS), torch.zeros_like(ROWS)
    with pytest.raises(InputError, match=f"^{name}: "):
        wrap(append_kv)(
            k_cache, v_cache, TOKENS, TOKENS, **{key: torch.tensor(x) for key, x in lists.items()}
        )
    assert not k_cache.any()
