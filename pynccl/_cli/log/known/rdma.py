"""InfiniBand and RoCE, through NCCL's own verbs transport."""

from __future__ import annotations

from .topic import NO_NETWORK, Ending, Role, Topic

_COMPLETION = r"Got completion (?:from peer \S{1,100} )?with (?:error |status=(?:\w{1,40}\()?)"

TOPICS = (
    Topic(
        "memory-lock",
        r"ibv_reg_\w{2,20} failed.{0,40}(?:Bad address|Invalid argument|not supported)",
        "The RDMA adapter could not register a buffer",
        "For GPU memory, that is GPUDirect RDMA failing: check that nvidia-peermem is loaded and "
        "matches the drivers. NCCL_NET_GDR_LEVEL=LOC runs without it, more slowly.",
    ),
    Topic(
        "memory-lock",
        r"ibv_(?:reg_mr|reg_dmabuf_mr|create_cq|create_qp|alloc_pd)\w{0,10} failed"
        r"|mlx5dv_create_qp failed",
        "The RDMA adapter refused memory",
        "Most often the limit on locked memory is too low: `ulimit -l` should say unlimited inside "
        "the job (Docker: --ulimit memlock=-1).",
    ),
    Topic(
        "rdma-unreachable",
        r"ibv_modify_qp failed.{0,40}(?:timed out|unreachable|No route)",
        "Two RDMA adapters cannot reach each other",
        "If the network connects only adapters of the same number (rails), set NCCL_CROSS_NIC=0. "
        "Otherwise choose adapters that share a network with NCCL_IB_HCA, and check the routes "
        "between the two GIDs. Test the pair with ib_write_bw.",
    ),
    Topic(
        "rdma-address",
        r"ibv_(?:modify_qp|query_gid) failed|ncclIbRoceGetVersionNum",
        "An RDMA connection could not be set up with the adapter's address",
        "On RoCE, the GID index is usually wrong. From NCCL 2.21, unset NCCL_IB_GID_INDEX; before, "
        "take it from show_gids. A container needs the adapter's network interface too.",
    ),
    Topic(
        "rdma-error",
        _COMPLETION + r"12\b",
        "An RDMA transfer got no answer",
        "The peer died, a link is down or congested, or on RoCE NCCL_IB_GID_INDEX is wrong. Read "
        "the peer's output first. Then test the two nodes with ib_write_bw, and try a higher "
        "NCCL_IB_TIMEOUT.",
        waits=True,
    ),
    Topic(
        "rdma-error",
        _COMPLETION + r"(?:4|10|11)\b",
        "An RDMA adapter was denied access to memory",
        "Often PCI ACS or the IOMMU is breaking GPUDirect RDMA, on this machine or the peer. If "
        "the job runs with NCCL_NET_GDR_LEVEL=LOC, turn ACS off.",
    ),
    Topic(
        "rdma-error",
        _COMPLETION + r"5\b",
        "An RDMA transfer was cancelled",
        "Its connection had already failed. Look for an earlier error, here or on the peer.",
        role=Role.EFFECT,
    ),
    Topic(
        "rdma-error",
        r"Got completion (?:from|with error)|ibv_post_(?:send|recv)\(\) failed|ibv_poll_cq",
        "An RDMA transfer failed",
        "Check the kernel log of both machines, and test them with ib_write_bw.",
    ),
    Topic(
        "rdma-error",
        r"Got CQE with error|communicator encountered a fatal error",
        "An RDMA transfer failed",
        "The adapter's own message, a completion or an event, says why. Check the kernel log.",
        role=Role.ECHO,
    ),
    Topic(
        "rdma-event",
        r"async fatal event",
        "The RDMA adapter reported a fatal event",
        "The adapter or one of its connections stopped working. Check ibstat and the kernel log on "
        "that machine.",
    ),
    Topic(
        "rdma-event",
        r"Got (?:non-fatal )?async (?:error )?event|GID table changed",
        "The RDMA adapter reported an event",
        "A port may have gone down or been reset. Check ibstat and the kernel log on that machine.",
        Ending.EITHER,
    ),
    Topic(
        "rdma-link-types",
        r"(?:connect|merge) incompatible devices|incompatible with the local|different link_layer",
        "InfiniBand and RoCE adapters are mixed",
        "Name adapters of one kind in NCCL_IB_HCA. ibstat shows each one's link layer.",
    ),
    Topic(
        "adapter-counts",
        r"mixed local (?:Coll)?Net device counts|that NIC is not available",
        "The machines have different numbers of network adapters",
        "Look for a port that is down (ibstat), or name the same adapters everywhere in "
        "NCCL_IB_HCA.",
    ),
    Topic(
        "adapter-counts",
        r"has a different number of devices",
        "Two ranks have joined different numbers of ports into one adapter",
        "A port may be down (ibstat). NCCL_IB_MERGE_NICS=0 uses each port by itself.",
        Ending.EITHER,
    ),
    Topic(
        "adapter-unusable",
        r"NET/IB : Unable to (?:open|query)|ibv_(?:open_device|get_device_list|query_\w{1,9}) fail",
        "An RDMA adapter could not be opened",
        "NCCL leaves it out. A container needs the devices in /dev/infiniband, and the adapter's "
        "user-space driver. ibv_devinfo should list it inside the job.",
        Ending.EITHER,
        fatal_with=NO_NETWORK,
    ),
    Topic(
        "gin-failed",
        r"Unable to use GIN|GIN GDAKI NICs have been created|GIN Error detected",
        "Networking that kernels start themselves (GIN) failed",
        "It needs nvidia-peermem or DMA-BUF, and support in every adapter that is used. Name only "
        "such adapters in NCCL_IB_HCA.",
        Ending.EITHER,
        fatal_with=("nccl-error", "rank-raised"),
    ),
    Topic(
        "collnet-unavailable",
        r"Cannot initialize CollNet|CollNet (?:is not supported|currently only supports)",
        "Reduction in the switches (CollNet) is not available",
        "NCCL uses ordinary connections instead. Check the SHARP plugin and its daemon, or unset "
        "NCCL_COLLNET_ENABLE.",
        Ending.GOES_ON,
    ),
    # These two are harmless alone. They are given as reasons for a fall-back to sockets.
    Topic(
        "no-verbs",
        r"Failed to open libibverbs",
        "libibverbs could not be opened",
        "",
        Ending.GOES_ON,
        at_info_level=True,
    ),
    Topic(
        "no-adapter",
        r"NET/IB : No device found",
        "no RDMA adapter was found",
        "",
        Ending.GOES_ON,
        at_info_level=True,
    ),
)
