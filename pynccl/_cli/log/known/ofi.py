"""The OFI plugin (aws-ofi-nccl) and libfabric below it, on AWS's EFA and HPE's Slingshot."""

from __future__ import annotations

from .topic import NO_NETWORK, Ending, Role, Topic

_OFI = r"^NET/OFI .{0,200}"
_SECURITY_GROUP = (
    "On EFA, the security group must allow all traffic from and to itself, with one inbound and "
    "one outbound rule that name the group, and the machines must be in one availability zone."
)
_MEMORY = Topic(
    "ofi-memory",
    r"(?:^NET/OFI |^Libfabric error: |^Unable to write to EQ).{0,200}Cannot allocate memory",
    "libfabric could not allocate or pin memory",
    "`ulimit -l` should say unlimited inside the job (Docker: --ulimit memlock=-1). On EFA, the "
    "huge pages may have run out: FI_EFA_USE_HUGE_PAGE=0 does without them.",
)
_NOT_STARTED = Topic(
    "plugin-failed",
    _OFI + r"(?:[iI]nitializ.{0,30}failed|Failing init|Failed to initialize|Only EFA provider is"
    r"|fi_getinfo\(\) call failed|Insufficient Libfabric devices|Couldn't open a fabric"
    r"|find any optimal provider|Failed to find CUDA Runtime|requires at least libfabric)",
    "The OFI network plugin did not start",
    "If the machine has a network for libfabric, `fi_info` inside the job should list its provider "
    "(efa on AWS, cxi on Slingshot). Check that the job sees the devices and a libfabric built "
    "with that provider, and check FI_PROVIDER.",
    Ending.EITHER,
    fatal_with=NO_NETWORK,
    if_fatal="NCCL had no other network to use, usually because NCCL_NET names this one.",
    if_survived="NCCL went on with another network, which is fine if the machine has none for "
    "this plugin.",
)
_TRANSFER = Topic(
    "ofi-transfer",
    _OFI + r"(?:complete[d]? with error|Unable to retrieve completion queue)"
    r"|^Libfabric error: |^Unable to write to EQ",
    "A transfer through libfabric failed",
    f"If no transfer ever worked, traffic is blocked. {_SECURITY_GROUP} If the job had been "
    "running, read the peer's output: it may have died. FI_LOG_LEVEL=warn prints more.",
    waits=True,
)

TOPICS = (
    _MEMORY,
    _MEMORY._replace(pattern="Cannot allocate memory", place="^libfabric", ending=Ending.EITHER),
    Topic(
        "ofi-unreachable",
        _OFI + r"(?:[uU]nreachable|No route to host|err: 113,|Unable to insert remote address)",
        "A machine cannot be reached through libfabric",
        f"{_SECURITY_GROUP} Test two machines with fi_pingpong.",
    ),
    _TRANSFER._replace(
        pattern=_OFI + r"with error.{0,100}(?:CANCELED|Operation canceled)",
        title="A transfer through libfabric was cancelled",
        advice="Its connection had already failed. Look for an earlier error, here or on the peer.",
        role=Role.EFFECT,
    ),
    _TRANSFER,
    _TRANSFER._replace(pattern=r"write_(?:tx|rx)_error", place="^libfabric", ending=Ending.EITHER),
    Topic(
        "ofi-registration",
        _OFI + r"(?:Unable to|Could not|Couldn't) register",
        "libfabric could not register a buffer",
        "Check `ulimit -l` inside the job. For GPU memory, libfabric must be built with CUDA "
        "support, and the kernel needs DMA-BUF or a peer-memory module. On Slingshot, try "
        "FI_MR_CACHE_MONITOR=userfaultfd and FI_CXI_DISABLE_HOST_REGISTER=1.",
    ),
    Topic(
        "ofi-endpoint",
        _OFI + r"(?:Couldn't (?:(?:allocate|enable) endpoint|open (?:CQ|AV|a fabric access)"
        r"|create (?:domain|completion))|Could not create Libfabric endpoint)",
        "libfabric could not open the network adapter",
        "The adapter has run out of resources, or the job may not use it. Look for processes left "
        "from an earlier job. On Slingshot, a job on one node needs `srun "
        "--network=single_node_vni`. FI_LOG_LEVEL=warn prints the reason.",
        Ending.EITHER,
        fatal_with=NO_NETWORK,
    ),
    Topic(
        "ofi-gpu-direct",
        _OFI + r"(?:GDR disabled on GDR-supported|GDR support reported to NCCL but|EMULATED_WRITE)",
        "The OFI plugin needs RDMA features that are turned off",
        "Install a current EFA driver and libfabric, check that the efa_nv_peermem module is "
        "loaded, and unset FI_EFA_USE_DEVICE_RDMA and OFI_NCCL_PROTOCOL.",
        Ending.EITHER,
        fatal_with=NO_NETWORK,
    ),
    Topic(
        "adapter-counts",
        _OFI + r"Unexpected number of remote (?:control )?rails",
        "The machines have different numbers of network adapters",
        "Use one instance type, and compare `fi_info -p efa` inside the job on each machine.",
    ),
    Topic(
        "no-gdrcopy",
        _OFI + r"GDRCopy",
        "The OFI plugin could not use GDRCopy",
        "Collectives do not need it, but networking that kernels start themselves (GIN) does. For "
        "that, load the gdrdrv module and give the job /dev/gdrdrv.",
        Ending.EITHER,
    ),
    _NOT_STARTED,
    _NOT_STARTED._replace(
        name="no-provider",
        pattern=r"fi_getinfo: provider \S{1,40} (?:output empty list|returned -61)",
        place="^libfabric",
        title="libfabric found no device for a provider",
        if_survived="",
    ),
    Topic(
        "ofi-teardown",
        _OFI + r"(?:already finalized|with inflight requests|Aborting due to call failure)",
        "The OFI plugin was shutting down",
        "",
        Ending.EITHER,
        Role.ECHO,
    ),
    # Given as a reason why connections do not use GPUDirect RDMA
    Topic(
        "ofi-no-gpu-direct",
        _OFI + r"(?:disabling GDR|GDR not supported)",
        "the OFI plugin turned GPUDirect RDMA off",
        "",
        Ending.GOES_ON,
        at_info_level=True,
    ),
)
