"""The well-known messages: how to recognize each, what it means and what to try."""

from __future__ import annotations

import re
from typing import NamedTuple


class Topic(NamedTuple):
    pattern: str
    title: str
    advice: str
    at_info_level: bool = False


# The first match wins, so a special case stands before the general one.
TOPICS = {
    "shm-full": Topic(
        r"(?:failed to extend|shared memory segment|posix_fallocate).{0,200}No space left"
        r"|failed to extend /dev/shm/\S{1,100} to \d{1,20} bytes$",
        "/dev/shm is full",
        "NCCL keeps buffers in /dev/shm, and Docker gives a container only 64 MB of it. Start the "
        "container with --shm-size=1g or --ipc=host; on Kubernetes, mount an emptyDir with "
        "medium: Memory at /dev/shm. Also look there for nccl-* files left by killed jobs.",
    ),
    "shm-failed": Topic(
        r"Error while \w{1,12}(?: to)? shared memory segment",
        "A shared memory segment could not be made or opened",
        "Most often /dev/shm is too small (Docker: --shm-size=1g), or ranks on one host do not see "
        "the same /dev/shm. NCCL_SHM_DISABLE=1 avoids it, at a cost in speed.",
    ),
    "duplicate-gpu": Topic(
        r"Duplicate GPU detected|Multiple [rR]anks (?:detected|are) using the same GPU",
        "Two ranks are on the same GPU",
        "NCCL needs a GPU for each rank. Select the device by local rank before making the "
        "communicator, check CUDA_VISIBLE_DEVICES, and start no more ranks on a node than it has "
        "GPUs. From 2.30, NCCL_MULTI_RANK_GPU_ENABLE=1 allows sharing, as an experiment.",
    ),
    "driver-too-old": Topic(
        r"CUDA driver version is insufficient",
        "The CUDA driver is missing, or too old for this NCCL",
        "Check that nvidia-smi works where the job runs (Docker needs --gpus). If it does, update "
        "the driver or install an NCCL built for the CUDA version that it shows.",
    ),
    "out-of-memory": Topic(
        r"Cuda failure.{0,12}'out of memory|Failed to CUDA (?:host alloc|malloc|calloc)",
        "NCCL could not allocate memory",
        "NCCL allocates buffers when it first connects, which may be long after init. Leave it "
        "room, and look for other processes on the GPU. A warning just before may give another "
        "cause.",
    ),
    "cuda-failure": Topic(
        r"Cuda failure",
        "A CUDA call failed inside NCCL",
        "CUDA also reports here the faults of earlier kernels, so the cause may be in other code. "
        "CUDA_LAUNCH_BLOCKING=1 helps to find it. For an invalid device, check "
        "CUDA_VISIBLE_DEVICES.",
    ),
    "no-interface": Topic(
        r"no (?:socket )?interface found|No usable listening interface",
        "NCCL found no network interface",
        "NCCL_SOCKET_IFNAME must match an interface that is up, on every node. `ip address` lists "
        "them.",
    ),
    "connect-failed": Topic(
        r"[cC]onnect to \S{1,100} (?:failed|returned)|exceeded (?:retries|timeouts|error retry)",
        "A rank could not connect to another",
        "The other rank has exited, a firewall is in the way, or NCCL chose an interface that the "
        "nodes do not share. Compare the address with your network, and set NCCL_SOCKET_IFNAME.",
    ),
    "peer-closed": Topic(
        r"Connection (?:closed by remote peer|reset by peer)",
        "Another rank closed its connection",
        "This is usually the effect and not the cause. Look for the first error of the rank at "
        "that address, and for a process that was killed, for instance for lack of memory.",
    ),
    "mismatch": Topic(
        r"[mM]essage truncated|Mismatched collective",
        "Ranks disagree about a message",
        "Every rank must make the same calls in the same order, with the same count and type, and "
        "with the same NCCL version, NCCL_ALGO and NCCL_PROTO. NCCL_DEBUG_SUBSYS=COLL logs each "
        "call.",
    ),
    "version-mismatch": Topic(
        r"Mismatched NCCL (?:git )?version|NCCL version mismatch",
        "Ranks run different versions of NCCL",
        "Install the same NCCL on every node, and check which libnccl.so.2 each process loads.",
    ),
    "rank-numbers": Topic(
        r"has already checked in|mismatch in rank count",
        "Ranks disagree about their numbers",
        "Two processes claimed one rank, or gave different sizes. Check what the launcher sets, "
        "and that no other job uses the same unique id or NCCL_COMM_ID.",
    ),
    "memory-lock": Topic(
        r"ibv_(?:reg_mr|create_cq|create_qp)\w{0,10} failed",
        "The RDMA adapter refused memory",
        "Most often the limit on locked memory is too low: `ulimit -l` should say unlimited inside "
        "the job (Docker: --ulimit memlock=-1).",
    ),
    "rdma-error": Topic(
        r"Got completion (?:from|with error)|Got CQE with error",
        "An RDMA transfer failed",
        "Status 12 means that the peer did not answer: it died, a link is down, or on RoCE "
        "NCCL_IB_GID_INDEX is wrong. Status 4 often means that PCI ACS is breaking GPUDirect. "
        "Status 5 only follows an earlier error. Test the two nodes with ib_write_bw.",
    ),
    "rdma-event": Topic(
        r"Got async event|async fatal event",
        "The RDMA adapter reported an event",
        "A port may have gone down or been reset. Check ibstat and the kernel log on that host.",
    ),
    "nvls-failed": Topic(
        r"Failed to bind NVLink SHARP",
        "NVLink SHARP could not be set up",
        "Check the Fabric Manager and the NVSwitches. NCCL_NVLS_ENABLE=0 runs without it.",
    ),
    "no-algorithm": Topic(
        r"[nN]o algorithm/protocol available",
        "No algorithm was left for a call",
        "NCCL_ALGO or NCCL_PROTO rules out all that could run it. Unset them.",
    ),
    "plugin-failed": Topic(
        r"NET/OFI .{0,60}(?:[fF]ailed|Failing)|Failed to initialize (?:any )?NET plugin",
        "A network plugin did not start",
        "NCCL goes on to the next network, in the end TCP sockets. If this machine has the "
        "plugin's hardware (EFA, for the OFI plugin), check that the job can see its devices.",
    ),
    "no-path": Topic(
        r"Could not find a path for pattern",
        "The topology search found no path",
        "NCCL fell back to one channel with the GPUs in order, which works but may be slow. Check "
        "NCCL_P2P_LEVEL, NCCL_P2P_DISABLE and NCCL_TOPO_FILE, and that /sys shows the PCI tree.",
        at_info_level=True,
    ),
    "p2p-disabled": Topic(
        r"P2P is disabled between",
        "Two connected GPUs cannot reach each other's memory",
        "Their data takes a slower way. That is normal for many consumer GPUs; between GPUs joined "
        "by NVLink it points to a fault. `nvidia-smi topo -p2p r` shows the pairs.",
        at_info_level=True,
    ),
    # These two are harmless alone. They are given as reasons for a fall-back to sockets.
    "no-verbs": Topic(r"Failed to open libibverbs", "libibverbs could not be opened", "", True),
    "no-adapter": Topic(r"NET/IB : No device found", "no RDMA adapter was found", "", True),
}

_WARNINGS = [(name, re.compile(topic.pattern)) for name, topic in TOPICS.items()]
_INFOS = [(name, pattern) for name, pattern in _WARNINGS if TOPICS[name].at_info_level]


def topic_of_warning(text: str) -> str | None:
    return next((name for name, pattern in _WARNINGS if pattern.search(text)), None)


def topic_of_info(text: str) -> str | None:
    return next((name for name, pattern in _INFOS if pattern.match(text)), None)
