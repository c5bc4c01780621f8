"""A launch in words: its calls, and the steps that they became."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from ..._glue import Call, Task, steps_in_order
from ..._plans.dtypes import Type
from ..._plans.ops import Op
from ..._plans.steps import Copy, Fill, Fold, Local, Native, Strided
from .. import history

_MOST_STEPS = 12  # shown of one call
_NCCL_TYPES = {
    Type.BOOL: "ncclUint8",
    Type.FLOAT8_E4M3FN: "ncclFloat8e4m3",
    Type.FLOAT8_E5M2: "ncclFloat8e5m2",
}
_PASSES = {
    Op.MAX_KEY: "store the floats as integers that sort alike, with NaN as the largest",
    Op.MIN_KEY: "store the floats as integers that sort alike, with NaN as the smallest",
    Op.FROM_KEY: "turn the integers back into floats",
    Op.DOUBLE: "double the result, without overflow",
}


def _native_text(step: Native, repeats: int) -> str:
    # The host engine has types and operations beyond NCCL's, which get no false prefix.
    kind = f"nccl{step.type.name.title()}" if step.type <= Type.BFLOAT16 else step.type.name.lower()
    parts = [_NCCL_TYPES.get(step.type, kind)]
    if step.scale is not None:
        parts.append(f"ncclPreMulSum {step.scale:g}")
    elif step.op is not None:
        parts.append(f"nccl{step.op.name.title()}" if step.op <= 4 else step.op.name.lower())
    word = "peer" if step.function in ("ncclSend", "ncclRecv") else "root"
    peer = "" if step.peer is None else f" {word}={step.peer}"
    truth = ", reading each byte as 0 or 1" if step.type is Type.BOOL else ""
    return f"{step.function}({', '.join(parts)}) count={step.elements * repeats}{peer}{truth}"


def _local_text(step: Local) -> str:
    if isinstance(step, Copy):
        return f"copy {step.nbytes} bytes from {step.source.buffer} to {step.target.buffer}"
    if isinstance(step, Strided):
        return f"strided copy of {step.nbytes} bytes in {len(step.boxes)} boxes"
    if isinstance(step, Fill):
        return "fill out with the identity"
    assert isinstance(step, Fold)  # elementwise steps are in no collective
    if step.rows == 1 and step.type is Type.BOOL:
        return "store every true byte as 1"
    if step.op in _PASSES:
        return _PASSES[step.op]
    kind = "prefixes" if step.prefixes else "fold"
    what = f"{step.type.name.lower()}, {step.op.name.lower()}"
    return f"{kind}({what}) of {step.rows} x {step.elements} elements, in rank order"


def _staging_text(call: Call, buffer: object, word: str) -> Iterator[str]:
    if isinstance(buffer, np.ndarray):
        if call.plan.runtime.is_gpu:
            way = f"{'to' if word == 'x' else 'from'} {call.plan.runtime.name}"
            yield f"stage {word}: {buffer.nbytes} bytes {way}, through pinned memory"
        elif not (buffer.flags.c_contiguous and buffer.flags.aligned and buffer.dtype.isnative):
            yield f"stage {word}: {buffer.nbytes} bytes through a contiguous copy"


def _preparations(call: Call) -> Iterator[str]:
    yield from _staging_text(call, call.source, "x")
    if call.staging is not None and call.staging.snapshot:
        yield "copy x, because the call overwrites it"


def _deliveries(call: Call) -> Iterator[str]:
    return _staging_text(call, call.target, "out")


def steps_of(task: Task) -> list[tuple[Call | None, str]]:
    """What the task's calls became, in order. NCCL's groups begin and end with no call."""
    planned: list[tuple[Call | None, str]] = []
    ordered, shown = steps_in_order((task,)), _MOST_STEPS * len(task.calls)
    for _, stage in itertools.groupby(ordered[:shown], key=lambda row: row[0]):
        rows = [(call, step) for _, call, step in stage]
        if not isinstance(rows[0][1], Native):
            planned += [(call, _local_text(step)) for call, step in rows]
            continue
        texts = [(call, _native_text(step, call.plan.repeats)) for call, step in rows]
        if len(rows) > 1:
            planned += [(None, "ncclGroupStart"), *((call, "  " + text) for call, text in texts)]
        planned.append((None, "ncclGroupEnd") if len(rows) > 1 else texts[0])
    if len(ordered) > shown:
        planned.append((None, f"... and {len(ordered) - shown} more steps"))
    return [
        *((call, text) for call in task.calls for text in _preparations(call)),
        *planned,
        *((call, text) for call in task.calls for text in _deliveries(call)),
    ]


def titled(task: Task) -> list[tuple[str, Call]]:
    calls = [call for call in task.calls if not call.plan.leaf]
    if task.capturing:
        return [("captured", call) for call in calls]
    state, first = task.comm, task.sequence - len(calls)
    later = history.numbered(state, state.issued - task.sequence)  # other threads' calls
    number = task.sequence - state.hidden + sum(s.internal or s.continues for _, _, s in later)
    number -= task.sequence - first - sum(call.plan.hidden for call in calls)
    titles = []
    for call in calls:
        number += not call.plan.hidden
        titles.append((f"call {number + call.plan.signature.internal}", call))
    return titles
