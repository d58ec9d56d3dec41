import pytest
import torch

from attn_dispatch import InputError, attention, select_keys
from attn_dispatch._contract.select import select_in_chunks

from .cases import brute_force, draw, in_order, sorted_arguments, whole_numbers


def test_random_calls_match_brute_force():
    for seed in range(150):
        call = draw(seed, dtype=[torch.float32, torch.bfloat16, torch.float64][seed % 3])
        lists = select_keys(**call)
        assert lists.dtype == torch.int32
        assert lists.is_contiguous()
        assert torch.equal(in_order(lists), brute_force(**call)), f"seed {seed}"


def test_small_chunks_change_nothing():
    for seed in range(30):
        call = draw(seed)
        assert torch.equal(select_in_chunks(*sorted_arguments(call), chunk=24), brute_force(**call)), seed


def test_a_small_call_by_hand():
    q, k = torch.ones(1, 1, 8, 1), torch.tensor([5.0, 1, 5, 9]).view(1, 1, 4, 1)
    assert select_keys(q, k, 2)[0, 0, 0].tolist() == [0, 3]
    assert select_keys(-q, k, 2, local=1)[0, 0, 0].tolist() == [1, 3]
    assert select_keys(q, k, 1, index_block=3)[0, 0, 0].tolist() == [1]
    assert select_keys(q, k, 2, causal=True, stride=2)[0, 0].tolist() == [
        *([-1, -1], [0, -1], [0, -1], [0, 1]),
        *([0, 1], [0, 2], [0, 2], [0, 3]),
    ]


def test_nan_is_the_best_score_and_minus_infinity_is_still_a_key():
    q, k = torch.ones(1, 1, 1, 1), torch.tensor([-torch.inf, 1, torch.nan, -torch.inf]).view(1, 1, 4, 1)
    assert select_keys(q, k, 1).flatten().tolist() == [2]
    assert select_keys(q, k, 3).flatten().tolist() == [0, 1, 2]


def test_scores_are_summed_in_float32_under_autocast():
    k = torch.tensor([[256.0, 0], [256, 1]]).view(1, 1, 2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        assert select_keys(torch.ones(1, 1, 1, 2), k, 1).item() == 1


def test_the_lists_serve_attention_and_carry_no_gradient():
    q, k, v = torch.randn(3, 2, 2, 9, 8).requires_grad_()
    lists = select_keys(q, k, 12, weights=q[..., 0], causal=True)
    assert not lists.requires_grad
    torch.testing.assert_close(attention(q, k, v, kv_indices=lists), attention(q, k, v, causal=True))


@pytest.mark.parametrize(
    ("q", "k", "count"), [((0, 2, 3), 4, 2), ((1, 2, 0), 4, 2), ((1, 2, 3), 0, 2), ((1, 2, 3), 4, 0)]
)
def test_empty_calls(q, k, count):
    lists = select_keys(torch.ones(*q, 4), torch.ones(q[0], 1, k, 4), count)
    assert torch.equal(lists, torch.full((*q, count), -1, dtype=torch.int32))


def test_keys_with_a_batch_of_one_serve_every_row():
    q, k = whole_numbers(3, 2, 4, 8), whole_numbers(1, 1, 9, 8)
    assert torch.equal(in_order(select_keys(q, k, 3)), brute_force(q, k, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": -1}, "count: expected an int"),
        ({"count": 2.5}, "count: expected an int"),
        ({"index_block": 0}, "index_block: expected an int from 1"),
        ({"stride": None}, "stride: expected an int from 1"),
        ({"local": 3}, "local: expected at most count"),
        ({"weights": torch.ones(1, 3, 2)}, "weights: expected q's shape less its last axis"),
        ({"weights": torch.ones(1, 2, 3).int()}, "weights: expected float16"),
        ({"weights": 1.0}, "weights: expected a dense tensor"),
        ({"k": torch.ones(1, 1, 5, 4, dtype=torch.int8)}, "k: expected float16"),
        ({"k": torch.ones(1, 1, 5, 3)}, "k: expected q's head dim"),
        ({"q": None}, "q: expected a tensor"),
        ({"layout": "sbhd"}, "layout: expected"),
        ({"kv_lens": torch.tensor([6])}, "kv_lens: expected values from 0 to 5"),
        ({"block_table": torch.tensor([[0]])}, "kv_lens: expected a tensor"),
        ({"block_table": torch.tensor([[1]]), "kv_lens": torch.tensor([2])}, "block_table: expected page"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        select_keys(**{"q": torch.ones(1, 2, 3, 4), "k": torch.ones(1, 1, 5, 4), "count": 2} | change)


class Indexer(torch.nn.Module):
    def forward(self, q, k, weights):
        return select_keys(q, k, 3, weights=weights, causal=True, stride=2, local=1)


def inputs(queries, keys):
    return whole_numbers(2, 4, queries, 8), whole_numbers(2, 1, keys, 8), whole_numbers(2, 4, queries)


def test_one_compiled_graph_serves_every_length():
    graphs = []
    compiled = torch.compile(
        Indexer(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for given in (inputs(12, 6), inputs(7, 20)):
        given[0].requires_grad_()
        assert torch.equal(compiled(*given), Indexer()(*given))
    assert len(graphs) == 1


def test_an_exported_graph_holds_the_operator():
    lengths = [{2: torch.export.Dim(name)} for name in ("queries", "keys", "queries")]
    program = torch.export.export(Indexer(), inputs(12, 6), dynamic_shapes=lengths)
    assert "attn_dispatch.select_keys" in str(program.graph)
    given = inputs(7, 20)
    assert torch.equal(program.module()(*given), Indexer()(*given))
    assert Indexer()(*(x.to("meta") for x in given)).shape == (2, 1, 7, 3)


def test_it_is_a_constant_under_torch_func():
    q, k, weights = inputs(12, 6)
    expected = Indexer()(q, k, weights)

    def loss(q):
        lists = Indexer()(q, k, weights)
        return q.sum() * lists.sum(), lists

    gradient, lists = torch.func.grad(loss, has_aux=True)(q)
    assert torch.equal(lists, expected)
    assert (gradient == expected.sum()).all()
    assert torch.equal(torch.func.jvp(loss, (q,), (q,), has_aux=True)[2], expected)
