"""Random programs over several streams and two communicators, run beside a serial NumPy model.

Every rank draws the same program, and its model holds the values of all ranks, one row each.
"""

import contextlib
import random
from typing import NamedTuple

import numpy as np
from streams.support import delay

import pynccl

CHUNK = 12  # every size of communicator divides it
OPS = {"sum": np.add, "max": np.maximum, "xor": np.bitwise_xor}  # NCCL lacks the last


class Pair(NamedTuple):
    array: pynccl.Array
    model: np.ndarray

    def cut(self, start, length):
        return Pair(self.array[start : start + length], self.model[:, start : start + length])


class Program:
    def __init__(self, comms, seed, *, delays):
        self.comms, self.rank, self.size = comms, comms[0].rank, comms[0].size
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.own_random = random.Random(f"{seed} {self.rank}") if delays else None
        self.streams = [pynccl.Stream(priority=priority) for priority in ("high", "low", 0)]
        self.pairs = [self.fresh() for _ in range(4)]
        self.works, self.steps, self.wrong = [], [], []

    def run(self, steps):
        """Returns a line for each result that differed from the model's."""
        moves = {self.reduce: 8, self.move: 4, self.fill: 3, self.assign: 3, self.upload: 1}
        moves |= {self.replace: 2, self.derive: 2, self.group: 2, self.on_numpy: 1, self.read: 1}
        moves |= {self.renew_stream: 0.5}
        for move in self.random.choices(list(moves), list(moves.values()), k=steps):
            self.steps.append(move.__name__)
            if self.own_random and self.own_random.random() < 0.15:
                streams = self.streams + [comm.stream for comm in self.comms]
                delay(self.own_random.choice(streams), self.own_random.randint(1, 3))
            with self.maybe_stream() or contextlib.nullcontext():
                move()
        for work, result, expected in self.works:
            work.wait()
            self.compare(result, expected)
        for pair in self.pairs:
            self.compare(*pair)
        return self.wrong

    def compare(self, array, model):
        if not np.array_equal(np.asarray(array), model[self.rank]):
            self.wrong.append(f"after {self.steps[-8:]}: {array} is not {model[self.rank]}")

    def maybe_stream(self):
        return self.random.choice([None] * 3 + self.streams)

    def numbers(self, length):
        return self.values.integers(-1000, 1000, (self.size, length), np.int32)

    def fresh(self):
        model = self.numbers(max(2, self.size) * CHUNK)
        return Pair(pynccl.asarray(model[self.rank]), model)

    def view(self, length=CHUNK, *, apart_from=()):
        """Chunks of one of the arrays."""
        while True:
            pair = self.random.choice(self.pairs)
            view = pair.cut(self.random.randrange(0, len(pair.array) - length + 1, CHUNK), length)
            if not any(np.shares_memory(view.model, other.model) for other in apart_from):
                return view

    def options(self):
        return {"stream": self.random.choice(self.streams)} if self.random.random() < 0.25 else {}

    def reduced(self, model, op):
        return np.broadcast_to(OPS[op].reduce(model, dtype=np.int32), model.shape).copy()

    def reduce(self, taken=()):
        comm, op = self.random.choice(self.comms), self.random.choice(["sum", "sum", *OPS])
        x = self.view(apart_from=taken)
        out = x if self.random.random() < 0.4 else self.view(apart_from=[x, *taken])
        if not taken and self.random.random() < 0.15:
            call = comm.prepare("all_reduce", x.array, op, out=out.array, **self.options())
            for _ in range(2):
                call()
                out.model[...] = self.reduced(x.model, op)
        else:
            comm.all_reduce(x.array, op, out=out.array, **self.options())
            out.model[...] = self.reduced(x.model, op)
        return [x, out]

    def move(self):
        comm, n, options = self.random.choice(self.comms), self.size, self.options()
        name = self.random.choice(["broadcast", "all_to_all", "gather", "scatter", "shift"])
        x = self.view(n * CHUNK if name == "scatter" else CHUNK)
        out = self.view(n * CHUNK if name == "gather" else CHUNK, apart_from=[x])
        options["out"] = out.array
        if name == "broadcast":
            comm.broadcast(x.array, root=(root := self.random.randrange(n)), **options)
            out.model[...] = x.model[root]
        elif name == "all_to_all":
            comm.all_to_all(x.array, **options)
            out.model[...] = x.model.reshape(n, n, -1).swapaxes(0, 1).reshape(n, -1)
        elif name == "gather":
            comm.all_gather(x.array, tiled=True, **options)
            out.model[...] = x.model.ravel()
        elif name == "scatter":
            comm.reduce_scatter(x.array, tiled=True, **options)
            out.model[...] = self.reduced(x.model, "sum")[0].reshape(n, -1)
        else:
            comm.send_recv(x.array, dest=(self.rank + 1) % n, source=(self.rank - 1) % n, **options)
            out.model[...] = np.roll(x.model, 1, axis=0)

    def fill(self):
        view, value = self.view(), self.random.randrange(1000)
        view.array.fill(value + self.rank)
        view.model[...] = value + np.arange(self.size)[:, None]

    def assign(self):
        """Between stretches that may overlap."""
        source, target = (
            self.random.choice(self.pairs).cut(self.random.randrange(CHUNK), CHUNK) for _ in "st"
        )
        target.array[...] = source.array
        target.model[...] = source.model.copy()

    def upload(self):
        view = self.view()
        view.model[...] = self.numbers(CHUNK)
        values = view.model[self.rank].copy()
        view.array[...] = values
        values.fill(-1)  # the assignment has taken its own copy

    def replace(self):
        """Drop an array with whatever work is pending on it, and allocate another of its size."""
        del self.pairs[self.random.randrange(len(self.pairs))]
        self.pairs.append(self.fresh())

    def derive(self):
        old = self.random.choice(self.pairs)
        del self.pairs[self.random.randrange(len(self.pairs))]
        if self.random.random() < 0.5:
            self.pairs.append(Pair(old.array.copy(), old.model.copy()))
        else:
            result = self.random.choice(self.comms).all_reduce(old.array, **self.options())
            self.pairs.append(Pair(result, self.reduced(old.model, "sum")))

    def group(self):
        with pynccl.group(wait=self.random.random() < 0.5):
            self.reduce(self.reduce([self.fresh()]))

    def on_numpy(self):
        model, comm = self.numbers(CHUNK), self.random.choice(self.comms)
        if self.random.random() < 0.3:
            self.compare(comm.all_reduce(model[self.rank]), self.reduced(model, "sum"))
            return
        x, result = self.view(), np.empty(CHUNK, np.int32)
        with pynccl.group(wait=False) as work:
            comm.all_reduce(x.array, out=result)
        self.works.append((work, result, self.reduced(x.model, "sum")))

    def read(self):
        self.compare(*self.view())

    def renew_stream(self):
        self.streams[self.random.randrange(len(self.streams))] = pynccl.Stream()
