"""The strided copy by itself, on the CPU and on the GPU, against NumPy."""

import numpy as np
import pytest

import pynccl
from pynccl._glue import unwrap
from pynccl._plans.plan import Plan
from pynccl._plans.steps import OUT, Box, Round, Steps, Strided, X
from pynccl._streams.launch import launch_local
from pynccl._streams.stream import queue_of

ROOM = 1 << 14  # bytes for each side of a box


def random_side(random, lengths, run, unit):
    """An offset and strides, in any order and direction and with gaps, that repeat no byte."""
    strides, extent, offset = [0] * len(lengths), run, unit * int(random.integers(3))
    for axis in random.permutation(len(lengths)):
        stride = extent + unit * int(random.integers(2))
        extent = stride * lengths[axis]
        backwards = random.random() < 0.3
        strides[axis] = -stride if backwards else stride
        offset += backwards * stride * (lengths[axis] - 1)
    return offset, strides


@pytest.mark.worlds("host", "nccl", sizes=(1,))
@pytest.mark.parametrize("count", [1, 96, 97, 250])
def test_boxes_of_every_alignment_and_rank_are_copied(comm, count):
    random = np.random.default_rng(count)
    source = random.integers(0, 256, count * ROOM, np.uint8)
    expected, boxes = np.zeros_like(source), []
    for start in range(0, count * ROOM, ROOM):
        unit = 2 ** int(random.integers(5))
        run = unit * int(random.integers(1, 6))
        lengths = random.integers(1, 4, random.integers(5) * (count != 97)).tolist()
        (to, to_strides), (at, strides) = (random_side(random, lengths, run, unit) for _ in "12")
        shape = (*lengths, run)
        np.ndarray(shape, np.uint8, expected, start + to, (*to_strides, 1))[...] = np.ndarray(
            shape, np.uint8, source, start + at, (*strides, 1)
        )
        axes = tuple(zip(lengths, to_strides, strides, strict=True))
        boxes.append(Box(OUT.plus(start + to), X.plus(start + at), run, axes))

    x, out = pynccl.asarray(source), pynccl.zeros(source.shape, np.uint8)
    plan = Plan(Steps([Round([Strided(tuple(boxes))])]))
    launch_local(plan, unwrap(x), unwrap(out), queue_of(comm.stream, unwrap(x).runtime))
    np.testing.assert_array_equal(out.numpy(), expected)
