import pytest
import torch

from attn_dispatch import AttnDispatchError, ConfigError, InputError, UnsupportedError, attention, explain

from ..support.cases import BF16, F16, packed, qkv

DENSE = qkv(2, 4, 6, 10, 8)
PACKED = packed([2, 4], [3, 7], dim=8)
LENS = torch.tensor([10, 3])
TABLE = torch.zeros(2, 1, dtype=torch.int32)
INT8 = {name: DENSE[name].detach().to(torch.int8) for name in "kv"}


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


# The call, the argument to blame, and words from what came and from what was expected.
BAD = [
    (DENSE | {"q": zeros(4, 6, 8)}, "q", "(4, 6, 8)", "rank 4"),
    (DENSE | {"q": [1.0]}, "q", "list", "a tensor"),
    (DENSE | {"v": None}, "v", "NoneType", "a tensor"),
    (DENSE | {"q": zeros(2, 4, 6, 8, dtype=torch.int32)}, "q", "int32", "float16"),
    (DENSE | {"q": zeros(2, 4, 6, 8).to_sparse()}, "q", "sparse", "dense"),
    (DENSE | {"k": zeros(2, 4, 10, 8, dtype=F16)}, "k", "torch.float16", "bfloat16"),
    (DENSE | {"k": DENSE["k"].to("meta")}, "k", "meta", "cpu"),
    (DENSE | {"k": zeros(2, 4, 10, 16)}, "k", "16", "8"),
    (DENSE | {"k": zeros(2, 3, 10, 8), "v": zeros(2, 3, 10, 8)}, "k", "3 heads", "divides q's 4"),
    (DENSE | {"k": zeros(3, 4, 10, 8), "v": zeros(3, 4, 10, 8)}, "k", "batch size 3", "2"),
    (DENSE | {"v": zeros(2, 4, 9, 8)}, "v", "(2, 4, 9, 8)", "(2, 4, 10, 8)"),
    (DENSE | {"dropout_p": 1.5}, "dropout_p", "1.5", "0 to 1"),
    (DENSE | {"dropout_p": float("nan")}, "dropout_p", "nan", "0 to 1"),
    (DENSE | {"dropout_p": None}, "dropout_p", "None", "0 to 1"),
    (DENSE | {"scale": float("inf")}, "scale", "inf", "finite"),
    (DENSE | {"scale": torch.ones(2)}, "scale", "tensor", "number"),
    (DENSE | {"scale": "0.5"}, "scale", "'0.5'", "number"),
    (DENSE | {"scale": torch.tensor(0.5, requires_grad=True)}, "scale", "multiply q", "a constant"),
    (DENSE | {"window": torch.tensor([1.5, 0])}, "window", "1.5", "(left, right)"),
    (DENSE | {"softcap": -1.0}, "softcap", "-1.0", "at least 0"),
    (DENSE | {"causal": "bottom_right"}, "causal", "bottom_right", "top_left"),
    (DENSE | {"causal": "top_left", "q_offset": 2}, "q_offset", "a value", "causal=True"),
    (DENSE | {"q_offset": 1.5}, "q_offset", "1.5", "an int"),
    (DENSE | {"layout": "sbhd"}, "layout", "sbhd", "bshd"),
    (DENSE | {"window": 4}, "window", "4", "(left, right)"),
    (DENSE | {"window": (-2, 0)}, "window", "-2", "-1"),
    (DENSE | {"backend": ["math"]}, "backend", "['math']", "name"),
    (DENSE | {"mask": zeros(1, 1, 6, 10)}, "mask", "bfloat16", "bias="),
    (DENSE | {"mask": zeros(6, 10, dtype=torch.bool)}, "mask", "(6, 10)", "rank 4"),
    (DENSE | {"bias": zeros(1, 1, 6, 10, dtype=torch.bool)}, "bias", "bool", "mask="),
    (DENSE | {"bias": zeros(1, 2, 6, 10)}, "bias", "(1, 2, 6, 10)", "(2, 4, 6, 10)"),
    (DENSE | {"sinks": zeros(3)}, "sinks", "(3,)", "(4,)"),
    (DENSE | {"alibi_slopes": zeros(4, 2)}, "alibi_slopes", "(4, 2)", "(2, 4)"),
    (DENSE | {"kv_lens": [10, 3]}, "kv_lens", "list", "a tensor"),
    (DENSE | {"kv_lens": LENS.float()}, "kv_lens", "float32", "int32"),
    (DENSE | {"kv_lens": LENS[:1]}, "kv_lens", "(1,)", "(2,)"),
    (DENSE | {"block_table": TABLE}, "kv_lens", "None", "block_table"),
    (DENSE | {"block_table": TABLE[0], "kv_lens": LENS}, "block_table", "(1,)", "pages per row"),
    (DENSE | {"shared_prefix": 1001}, "shared_prefix", "1001", "without block_table"),
    (
        DENSE | {"block_table": TABLE, "kv_lens": LENS, "shared_prefix": -99},
        "shared_prefix",
        "-99",
        "at least 0",
    ),
    (DENSE | {"block_table": TABLE, "kv_lens": LENS, "shared_prefix": 1.5}, "shared_prefix", "1.5", "an int"),
    (DENSE | INT8, "k_scale", "None", "int8"),
    (DENSE | INT8 | {"k_scale": zeros(8), "v_scale": zeros(1)}, "k_scale", "(8,)", "(2, 4, 10, 1)"),
    (DENSE | {"v_scale": zeros(1)}, "v_scale", "a tensor", "None"),
    (DENSE | {"index_block": 4}, "index_block", "4", "1 without kv_indices"),
    (DENSE | {"kv_indices": zeros(2, 1, 6, 3).int(), "index_block": 0}, "index_block", "0", "at least 1"),
    (DENSE | {"kv_indices": zeros(2, 1, 6, 3)}, "kv_indices", "bfloat16", "int32"),
    (DENSE | {"kv_indices": zeros(2, 6, 3).int()}, "kv_indices", "(2, 6, 3)", "(2, 1 or 4, 6, n)"),
    (DENSE | {"kv_indices": zeros(2, 2, 6, 3).int()}, "kv_indices", "(2, 2, 6, 3)", "(2, 1 or 4, 6, n)"),
    (DENSE | {"kv_indices": LENS[0]}, "kv_indices", "()", "(2, 1 or 4, 6, n)"),
    (PACKED | {"kv_indices": zeros(1, 1, 6, 3).int()}, "kv_indices", "(1, 1, 6, 3)", "(1 or 4, 6, n)"),
    (PACKED | {"cu_seqlens_k": None}, "cu_seqlens_k", "None", "cu_seqlens_q"),
    (PACKED | {"cu_seqlens_k": LENS}, "cu_seqlens_k", "(2,)", "(3,)"),
    (PACKED | {"q": DENSE["q"]}, "q", "(2, 4, 6, 8)", "rank 3"),
    (PACKED | {"bias": zeros(1, 1, 1, 1)}, "bias", "a tensor", "packed"),
    (PACKED | {"max_seqlen_q": 4.5}, "max_seqlen_q", "4.5", "an int"),
]


@pytest.mark.parametrize(("arguments", "name", "got", "expected"), BAD, ids=[f"{c[1]} {c[2]}" for c in BAD])
def test_error_names_the_argument_what_came_and_what_was_expected(arguments, name, got, expected):
    attention(**DENSE)  # A good call of the same shapes is cached, and must not let the bad one through.
    for function in (attention, explain):
        with pytest.raises(InputError) as caught:
            function(**arguments)
        before, _, after = str(caught.value).rpartition(", got ")
        assert before.startswith(f"{name}: expected")
        assert expected in before
        assert got in after


def test_errors_are_also_the_built_in_kinds():
    for error, kind in (
        (InputError, ValueError),
        (ConfigError, ValueError),
        (UnsupportedError, NotImplementedError),
    ):
        assert issubclass(error, AttnDispatchError)
        assert issubclass(error, kind)


def test_subclass_without_storage_is_not_mistaken_for_a_plain_tensor():
    from torch.testing._internal.two_tensor import TwoTensor

    q, sinks = torch.randn(1, 2, 4, 8), torch.randn(2)
    attention(q, q, q, sinks=sinks)
    with pytest.raises(InputError, match=r"sinks: expected a plain tensor.*TwoTensor"):
        attention(q, q, q, sinks=TwoTensor(sinks, sinks))
