"""Mistakes in how NCCL was called or configured."""

from __future__ import annotations

from .topic import Ending, Topic

TOPICS = (
    Topic(
        "mismatch",
        r"Message truncated",
        "Ranks disagree about a message while they connect",
        "They run different versions of NCCL, have different NCCL_* settings, or make their "
        "communicators or first calls in different orders.",
        place=r"bootstrap",
    ),
    Topic(
        "mismatch",
        r"[mM]essage truncated|Mismatched collective|collective mismatch"
        r"|symmetric registration check failed",
        "Ranks disagree about a message",
        "Every rank must make the same calls in the same order, with the same count and type, and "
        "with the same NCCL version, NCCL_ALGO and NCCL_PROTO. NCCL_DEBUG_SUBSYS=COLL logs each "
        "call.",
    ),
    Topic(
        "version-mismatch",
        r"Mismatched NCCL (?:git )?version|NCCL version mismatch|compiled with too old version",
        "Ranks run different versions of NCCL",
        "Install the same NCCL on every node, and check which libnccl.so.2 each process loads.",
    ),
    Topic(
        "rank-numbers",
        r"has already checked in|mismatch in (?:rank count|info from procs)|Invalid rank requested"
        r"|rank \d{1,9} exceeds ndev",
        "Ranks disagree about their numbers",
        "Two processes claimed one rank, or gave different sizes. Check what the launcher sets, "
        "and that no other job uses the same unique id or NCCL_COMM_ID.",
    ),
    Topic(
        "no-algorithm",
        r"[nN]o algorithm/protocol available",
        "No algorithm was left for a call",
        "NCCL_ALGO or NCCL_PROTO rules out all that could run it. Unset them.",
    ),
    Topic(
        "bad-setting",
        r"Unrecognized (?:element|prefix) token|except the first must have a prefix"
        r"|Invalid NCCL_COMM_ID|Invali[dg] config|NCCL_CONFIG_INITIALIZER|NCCL_NET_FORCE_MERGE"
        r"|No valid \S{1,30}:\S{1,10} pair|when NCCL_COMM_ID is set",
        "A setting has a value that NCCL does not accept",
        "The message names the value. Check the NCCL_* variables, /etc/nccl.conf, ~/.nccl.conf and "
        "the communicator's config against the manual of this NCCL version.",
    ),
    Topic(
        "setting-ignored",
        r"is being ignored because|greater than the maximum|User asked for a m|Ignoring SHM"
        r"|is too big\. Limiting|cap it to|set both to|ignoring NCCL_|Invalid NCCL_\w{0,9}NTHREADS",
        "NCCL ignored or limited a setting",
        "The message names it, and the value used instead.",
        Ending.GOES_ON,
    ),
    Topic(
        "bad-buffer",
        r"is not a valid pointer|mismatchs with NCCL device",
        "A buffer is not in the memory of the communicator's GPU",
        "Select the GPU before allocating, and pass no CPU memory or freed memory.",
    ),
    Topic(
        "bad-argument",
        r": invalid (?:root|type|reduction operation) |argument is NULL|FP8 reduction support"
        r"|Invalid device (?:count|\d)|unknown to this communicator|does not match type given",
        "A call had an argument that NCCL does not accept",
        "The message names it. A type or an operation may need a newer NCCL or a newer GPU.",
    ),
    Topic(
        "bad-group",
        r"to self without a matching|not in a group call|not allowed in the same group"
        r"|mixing different streams|Too many (?:async|aggregated) operations|launch too many",
        "A group of calls is not valid",
        "Each ncclGroupStart needs one ncclGroupEnd, and a send to the same rank needs its recv in "
        "the same group. Old versions of NCCL also limit a group's length and its streams.",
    ),
    Topic(
        "bad-communicator",
        r"has already been destroyed|corrupted comm object|communicator was revoked"
        r"|use communicator before the previous operation",
        "A communicator was used when it was gone or not ready",
        "Do not use one after destroy, abort or revoke. With a non-blocking one, wait until "
        "ncclCommGetAsyncError gives ncclSuccess before the next call.",
    ),
)
