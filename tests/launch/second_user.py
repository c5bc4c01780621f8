"""A job of two ranks. Before rank 1 calls `init`, a second Unix user does so in its place.

That user has all of the launcher's variables, and a home folder of their own. They try once as
rank 1 of 2, and once as rank 1 of 3.
"""

import encodings.idna  # noqa: F401 (the second user may not be able to read Python's files)
import os
import sys
import tempfile

import pynccl
from pynccl._launch import launchers

NOBODY = 65534


def as_second_user(size):
    if child := os.fork():
        return child
    try:
        pynccl.init(rank=0, size=1, backend="host").close()  # for its imports
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        for name in {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} & set(os.environ):
            os.environ[name] = str(size)
        with tempfile.TemporaryDirectory(dir="/dev/shm") as home:
            os.environ["XDG_CONFIG_HOME"] = home
            pynccl.init(timeout=30)
    except Exception as error:
        os.write(1, f"user {os.getuid()}: {error}\n".encode())
    finally:
        os._exit(0)


if launchers.detect().rank == 1:
    for child in [as_second_user(2), as_second_user(3)]:
        os.waitpid(child, 0)
with pynccl.init(timeout=40) as comm:
    sys.stdout.write(f"the job's users: {comm.all_gather_object(os.getuid())}\n")
