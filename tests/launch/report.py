"""The one script that the tests start under every launcher. It prints what its rank became."""

import json
import socket
import sys

if "--without-mpi4py" in sys.argv:
    sys.modules["mpi4py"] = None  # Python's own way of saying that a module is not there

import pynccl

with pynccl.init() as first, pynccl.init() as comm:
    report = {
        "rank": comm.rank,
        "size": comm.size,
        "local_rank": comm.local_rank,
        "backend": comm.backend,
        "device": str(comm.device),
        "host": socket.gethostname(),
        "total": int(first.all_reduce(first.rank) + comm.all_reduce(1)),
    }
    sys.stdout.write(json.dumps(report) + "\n")
