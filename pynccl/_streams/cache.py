"""When the pools give their cached GPU and pinned memory back to the system."""

from __future__ import annotations

import itertools
import math
import time

from .._engines import captures, gpus
from .pool import CACHE_BYTES, gpu_pools

PAUSE_SECONDS = 5.0  # between two trims, or a loop over large arrays would free them in each turn

_last_trim = -math.inf
_retries = itertools.cycle(range(1, 32))  # uneven, so that they meet every point of a loop


def empty_cache() -> None:
    """Free the GPU memory and pinned memory that pynccl keeps from dropped arrays.

    It first waits for pynccl's work on the GPUs that this thread drives. A free waits for all GPUs
    of the process, so nothing is freed while other threads keep theirs busy with calls.
    """
    captures.notice_ends()
    for pool in list(gpu_pools):
        if not gpus.is_another_threads(pool.runtime):
            pool.drain()
    for pool in list(gpu_pools):
        pool.trim(patience=0.25)


def tidy() -> int:
    """Empty the caches that have outgrown their limit, if that cannot block.

    Returns after how many launches to try again, or 0. src/glue/notices.c says when it is called.
    """
    global _last_trim
    full = [pool for pool in list(gpu_pools) if pool.cached_bytes() > CACHE_BYTES]
    if full and time.monotonic() - _last_trim > PAUSE_SECONDS:
        for pool in full:
            if not gpus.has_graphs_beside(pool.runtime):
                pool.trim()
        full = [pool for pool in full if pool.cached_bytes() > CACHE_BYTES]
        if not full:
            _last_trim = time.monotonic()
    return next(_retries) if full else 0
