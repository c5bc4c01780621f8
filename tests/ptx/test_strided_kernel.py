"""The shipped strided.ptx, executed, against NumPy."""

import struct

import numpy as np
import pytest
from ptx.machine import READ, WRITE, Memory, shipped
from shapes.test_strided_copy import random_side

MOST_BOXES, MOST_AXES = 96, 40
ROOM = 1 << 17  # bytes for each side of a box


def copy(memory, boxes, grid):
    """Each box is (to, from, width, run in bytes, lengths, strides of `to`, strides of `from`)."""
    packed, axes, pairs = b"", [], []
    for number, (to, at, width, run, lengths, to_strides, strides) in enumerate(boxes):
        packed += struct.pack("3Q2HI", to, at, run // width, len(axes), len(lengths), width)
        axes += zip(lengths, to_strides, strides, strict=True)
        source = memory.array(READ, at, (*lengths, run), np.uint8, (*strides, 1))
        source[...] = np.random.default_rng(number).integers(1, 256, source.shape)
        pairs.append((memory.array(WRITE, to, source.shape, np.uint8, (*to_strides, 1)), source))
    # `struct strided_job` of src/strided/job.h
    argument = packed.ljust(32 * MOST_BOXES, b"\xff")
    argument += b"".join(struct.pack("Q2q", *axis) for axis in axes).ljust(24 * MOST_AXES, b"\xff")
    state = shipped("strided").launch(memory, argument, *grid, rows=len(boxes))
    for target, source in pairs:
        np.testing.assert_array_equal(target, source)
    return state


def random_box(random, number, width, rank):
    run, lengths = width * int(random.integers(1, 8)), random.integers(1, 5, rank).tolist()
    (to, to_strides), (at, strides) = (random_side(random, lengths, run, width) for _ in "12")
    start = 2 * number * ROOM
    return start + to, start + ROOM + at, width, run, lengths, to_strides, strides


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
@pytest.mark.parametrize("grid", [(1, 1), (2, 3), (1, 256)], ids=str)
def test_boxes_of_every_rank_are_copied_in_units_of_their_width(width, grid):
    random = np.random.default_rng([width, *grid])
    boxes = [random_box(random, number, width, number % 5) for number in range(20)]
    state = copy(Memory(40 * ROOM), boxes, grid)
    units = sum(run // width * int(np.prod(lengths)) for _, _, _, run, lengths, *_ in boxes)
    assert state.stores[width] == sum(state.stores) == units
    assert state.loads[width] == sum(state.loads)


def test_a_job_that_is_full_of_boxes_and_axes():
    random = np.random.default_rng(0)
    ranks = [0] * (MOST_BOXES - MOST_AXES) + [1] * MOST_AXES
    boxes = [random_box(random, number, 1 << number % 5, rank) for number, rank in enumerate(ranks)]
    copy(Memory(2 * MOST_BOXES * ROOM), boxes, (2, 2))


def test_strides_beyond_4_gib_in_both_directions():
    far = (1 << 32) + 64
    copy(Memory(3 * far), [(2 * far + 32, 0, 4, 12, [3], [-far], [far])], (1, 2))
