"""The bench's inputs reduce to the same values in any order and at any precision."""

import numpy as np
import pytest

from pynccl._cli.bench import values

KINDS = [(name, op) for name, code in values.TYPES.items() for op in values.ops_for(code.dtype)]


@pytest.mark.parametrize(("name", "op"), KINDS)
@pytest.mark.parametrize("ranks", [4, 300])
def test_rounding_at_every_hop_in_any_order_gives_the_expected_result(name, op, ranks):
    dtype = values.TYPES[name].dtype
    table = terms = values.inputs(dtype, op, ranks, 1)
    if op == "avg":  # as NCCL does it
        terms = table * np.array(1 / ranks).astype(dtype)
    elif op == "mulsum":
        terms = table * np.array([[values.scale_of(rank)] for rank in range(ranks)]).astype(dtype)
    first, *rest = np.random.default_rng(0).permutation(ranks)
    total = terms[first]
    for rank in rest:
        total = values.OPS[op](total, terms[rank])
    assert total.dtype == dtype
    assert np.array_equal(total, values.reduced(table, op))
    assert len(set(total.tolist())) > 1


@pytest.mark.parametrize(("name", "op"), KINDS)
def test_a_rank_whose_input_is_lost_changes_the_result(name, op):
    table = values.inputs(values.TYPES[name].dtype, op, 20, 1)
    right = values.reduced(table, op)
    for lost in range(20):
        doubled = table.copy()
        doubled[lost] = table[lost - 1]
        assert not np.array_equal(values.reduced(doubled, op), right), lost
