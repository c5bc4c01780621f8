"""A trainer pushes its weights to workers that were started apart from it, and may be replaced.

In three terminals, in any order:

    pynccl run -n 2 examples/weight_sync.py trainer
    python examples/weight_sync.py worker 1
    python examples/weight_sync.py worker 2 --die-at 3

Start the last one again without --die-at, and all end with the same weights. The trainers have a
communicator of their own. Their rank 0 is also rank 0 of a second one, which meets by name.

On several machines, give all --rendezvous tcp://TRAINER:PORT, and the same PYNCCL_SECRET unless
they share a home folder.
"""

import argparse
import hashlib
import os
import signal
from collections.abc import Callable
from typing import Any

import numpy as np

import pynccl

ATTEMPTS = 30  # each may last as long as the timeout

Weights = dict[str, Any]


class Link:
    """The communicator of the trainer and the workers, which is made anew when one is lost."""

    def __init__(self, rank: int, args: argparse.Namespace, device: Any) -> None:
        self.comm: pynccl.Communicator | None = None
        self.options = {
            "rank": rank,
            "size": 1 + args.workers,
            "rendezvous": args.rendezvous,
            "job": "weight sync",
            "timeout": args.timeout,
            "device": device,
        }

    def run(self, exchange: Callable[[pynccl.Communicator], Any]) -> Any:
        """Repeat the exchange until every rank has been through it."""
        for _ in range(ATTEMPTS):
            try:
                if self.comm is None:
                    self.comm = pynccl.init(**self.options)
                result = exchange(self.comm)
                self.comm.barrier()  # a broadcast can end on the root before it has arrived
                return result
            except (pynccl.PeerLostError, pynccl.CommTimeoutError, pynccl.NcclError) as error:
                print(f"meeting again, after: {str(error).splitlines()[0]}", flush=True)
                if self.comm is not None:
                    self.comm.abort()
                    self.comm = None
        raise SystemExit("the other processes did not come back")

    def close(self) -> None:
        if self.comm is not None:
            self.comm.close()


def push(comm: pynccl.Communicator, step: int, is_last: bool, weights: Weights) -> None:
    layout = {name: (array.shape, array.dtype) for name, array in weights.items()}
    comm.broadcast_object((step, is_last, layout))
    comm.broadcast(weights, out=weights)


def pull(comm: pynccl.Communicator) -> tuple[int, bool, Weights]:
    """Into new arrays, so that an update that breaks off leaves the old weights whole."""
    step, is_last, layout = comm.broadcast_object(None)
    weights = {
        name: pynccl.empty(shape, dtype, device=comm.device)
        for name, (shape, dtype) in layout.items()
    }
    return step, is_last, comm.broadcast(weights, out=weights)


def train(args: argparse.Namespace) -> None:
    """Fit a linear map by gradient descent, each trainer on data of its own."""
    truth = np.random.default_rng(0).normal(size=(64, 8))
    weights = {"matrix": np.zeros((64, 8), np.float32), "bias": np.zeros(8)}
    with pynccl.init() as trainers:
        link = Link(0, args, trainers.device)
        random = np.random.default_rng(1 + trainers.rank)
        for step in range(1, args.steps + 1):
            x = random.normal(size=(256, 64))
            error = x @ weights["matrix"] + weights["bias"] - (x @ truth + 1)
            gradients = {"matrix": x.T @ error / len(x), "bias": error.mean(axis=0)}
            for name, gradient in trainers.all_reduce(gradients, "avg").items():
                weights[name] -= 0.5 * gradient
            if trainers.rank == 0:
                link.run(lambda comm, step=step: push(comm, step, step == args.steps, weights))
        link.close()
        trainers.barrier()
        report(f"trainer {trainers.rank}", args.steps, weights)


def serve(args: argparse.Namespace) -> None:
    link, is_last = Link(args.rank, args, args.gpu), False
    while not is_last:
        step, is_last, weights = link.run(pull)
        if step == args.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
    link.close()
    report(f"worker {args.rank}", step, {name: array.numpy() for name, array in weights.items()})


def report(who: str, step: int, weights: Weights) -> None:
    digest = hashlib.sha256(b"".join(weights[name].tobytes() for name in sorted(weights)))
    print(f"{who} ends at step {step} with weights {digest.hexdigest()[:16]}", flush=True)


def main() -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--rendezvous", default="tcp://localhost:29600", help="where to meet")
    common.add_argument("--workers", type=int, default=2, help="how many there are")
    common.add_argument("--timeout", type=float, default=20, help="seconds until a rank is lost")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    roles = parser.add_subparsers(required=True)
    trainer = roles.add_parser("trainer", parents=[common])
    trainer.add_argument("--steps", type=int, default=6)
    trainer.set_defaults(role=train)
    worker = roles.add_parser("worker", parents=[common])
    worker.add_argument("rank", type=int, help="from 1 to the number of workers")
    worker.add_argument("--gpu", type=int, help="the number of the GPU to use")
    worker.add_argument("--die-at", type=int, metavar="STEP", help="be killed after this update")
    worker.set_defaults(role=serve)
    args = parser.parse_args()
    args.role(args)


if __name__ == "__main__":
    main()
