"""An all-reduce of a dict of small CPU tensors on `host`, against flattening by hand for Gloo.

The targets are against PyTorch's own helpers, which flatten into a new tensor and copy back in one
call each. A flat tensor that is kept from call to call, as DistributedDataParallel keeps its
buckets, is shown beside them.
"""

import sys
import tempfile
from statistics import median

import pynccl

from . import jobs, timing
from .report import Row, Run

ROWS = {
    "tensors/dict": ("comm.all_reduce(tree, out=tree)", 1),
    "tensors/dict/prepared": ("prepared()", 2),
}
KEYS = list(ROWS)
FLATTENED, KEPT = "Gloo, flattened", "Gloo, in a kept bucket"
BY_HAND = {
    FLATTENED: "flat = torch._utils._flatten_dense_tensors(leaves); dist.all_reduce(flat)\n"
    "torch._foreach_copy_(leaves, torch._utils._unflatten_dense_tensors(flat, leaves))",
    KEPT: "torch._foreach_copy_(views, leaves); dist.all_reduce(bucket)\n"
    "torch._foreach_copy_(leaves, views)",
}


def measure(run: Run) -> None:
    if not jobs.installed("Gloo"):
        run.leave_out("Gloo, which `make bench` installs")
        return
    command = [*jobs.launcher("Gloo", 2), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    with tempfile.TemporaryDirectory() as folder:
        answers = jobs.answers(command, {"BENCHMARK_STORE": f"{folder}/store"})
    for answer in answers:
        run.versions |= answer.pop("versions")
        key, times = answer["key"], answer["times"]
        peers = {name: median(times[name]) for name in BY_HAND}
        ratio = timing.median_ratio(times[FLATTENED], times["pynccl"])
        run.rows.append(
            Row(key, median(times["pynccl"]), peers, ratio, ROWS[key][1], details=answer)
        )


def one_rank(effort: str, *keys: str) -> None:
    from .cpu_rank import Gloo

    with pynccl.init(backend="host") as comm:
        gloo, shapes = Gloo(comm), [(8,), (16, 16), (64,), (4, 8)]
        torch = gloo.torch
        tree = {f"layer{n}": torch.zeros(shapes[n % 4]) for n in range(300)}
        leaves = list(tree.values())
        bucket = torch._utils._flatten_dense_tensors(leaves)
        names = {"torch": torch, "dist": gloo.dist, "comm": comm, "tree": tree, "leaves": leaves}
        names.update(bucket=bucket, views=torch._utils._unflatten_dense_tensors(bucket, leaves))
        names["prepared"] = comm.prepare("all_reduce", tree, out=tree)
        for key in keys:
            statements = {"pynccl": ROWS[key][0], **BY_HAND}
            for statement in statements.values():
                for number, leaf in enumerate(leaves):
                    leaf.fill_(number + comm.rank)
                exec(statement, names)
                if not all((leaf == 2 * n + 1).all() for n, leaf in enumerate(leaves)):
                    raise SystemExit(f"{key}: `{statement}` gave rank {comm.rank} a wrong result")
            torch._foreach_zero_(leaves)  # which stay finite however often they are added
            times = timing.turn_about(statements, names, gloo.team, getattr(timing, effort))
            if comm.rank == 0:
                timing.answer(key=key, times=times, statements=statements, versions=gloo.versions)
        gloo.dist.destroy_process_group()


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
