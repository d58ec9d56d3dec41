from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import attn_dispatch  # noqa: F401 (it defines the operators)

DATA = Path(__file__).parent / "data"
SCHEMAS = [line for path in sorted(DATA.glob("*/schemas.txt")) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("path", sorted(DATA.glob("*/*.pt2")), ids=lambda path: path.stem)
def test_a_saved_graph_gives_the_same_numbers(path):
    stored = torch.load(path.with_suffix(".pt"), weights_only=True)
    try:
        module = torch.export.load(path).module()
    except Exception as error:
        if torch.__version__ < stored["torch"].partition("+")[0]:
            pytest.skip(f"this torch can't load what torch {stored['torch']} exported: {error}")
        raise
    outputs = module(*stored["inputs"])
    assert_close(outputs, stored["outputs"])
    if leaves := [x for x in stored["inputs"] if x.requires_grad]:
        assert_close(torch.autograd.grad(outputs, leaves, stored["d_outputs"]), stored["gradients"])


def described(arguments):
    return [(a.name, str(a.real_type), a.kwarg_only, a.is_write, a.default_value) for a in arguments]


@pytest.mark.parametrize("line", SCHEMAS, ids=lambda line: line.partition("(")[0])
def test_an_operator_gains_only_arguments_with_defaults_at_the_end(line):
    released = torch._C.parse_schema(line)
    operator = getattr(torch.ops.attn_dispatch, released.name.partition("::")[2])
    schema = getattr(operator, released.overload_name or "default")._schema
    count = len(released.arguments)
    assert described(schema.arguments[:count]) == described(released.arguments)
    assert all(argument.has_default_value() for argument in schema.arguments[count:])
    assert described(schema.returns) == described(released.returns)
