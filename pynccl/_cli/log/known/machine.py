"""What a machine or a container lacks: shared memory, descriptors, a view of its own hardware."""

from __future__ import annotations

from .topic import Ending, Topic

TOPICS = (
    Topic(
        "ras-unavailable",
        r"^Call to ",
        "NCCL's monitoring service (RAS) could not start",
        "The job does not need it. Usually another job on the machine has its port; NCCL_RAS_ADDR "
        "chooses another, and NCCL_RAS_ENABLE=0 turns it off.",
        Ending.GOES_ON,
        place=r"\bras/",
    ),
    Topic(
        "shm-full",
        r"(?:failed to extend|shared memory segment|posix_fallocate|shm_open).{0,200}No space left"
        r"|failed to extend /dev/shm/\S{1,100} to \d{1,20} bytes$",
        "/dev/shm is full",
        "NCCL keeps buffers in /dev/shm, and Docker gives a container only 64 MB of it. Start the "
        "container with --shm-size=1g or --ipc=host; on Kubernetes, mount an emptyDir with "
        "medium: Memory at /dev/shm. Also look there for nccl-* files left by killed jobs.",
    ),
    Topic(
        "open-files",
        r"Too many open files",
        "A process has too many open files",
        "NCCL needs descriptors for every peer of every communicator. Raise `ulimit -n` inside "
        "the job (Docker: --ulimit nofile=65536), and destroy communicators that are not in use.",
    ),
    Topic(
        "shm-failed",
        r"Error while attaching to shared memory segment|Call to shm_open failed",
        "A rank could not open another's shared memory",
        "Ranks on one machine must see the same /dev/shm. The other rank may also have exited, or "
        "systemd removed the file at a logout (set RemoveIPC=no in logind.conf). "
        "NCCL_SHM_DISABLE=1 avoids it, at a cost in speed.",
    ),
    Topic(
        "shm-failed",
        r"Error while creating shared memory segment|failed to create shared memory file"
        r"|failed to extend /dev/shm|Could not map /dev/shm",
        "A shared memory segment could not be made",
        "Most often /dev/shm is too small (Docker: --shm-size=1g) or not writable. "
        "NCCL_SHM_DISABLE=1 avoids it, at a cost in speed.",
    ),
    Topic(
        "threads",
        r"Thread creation failed|pthread_create failed",
        "NCCL could not start a thread",
        "Check `ulimit -u`, and the container's limit on processes (Docker: --pids-limit).",
    ),
    Topic(
        "cpu-memory",
        r"Failed to malloc|malloc\(size=\d{1,20}\) returned null|malloc of \d{1,20} bytes failed",
        "NCCL could not allocate CPU memory",
        "Check the job's memory limit and `ulimit -v`. An absurd size points to ranks that run "
        "different versions of NCCL.",
    ),
    Topic(
        "topology-file",
        r"^XML (?:Parse|Mismatch|Topology|Graph|Import)|Could not open XML|XML parser is limited",
        "NCCL could not use a topology or graph file",
        "Check that NCCL_TOPO_FILE and NCCL_GRAPH_FILE name whole files, made for this kind of "
        "machine. Without them, NCCL reads /var/run/nvidia-topologyd/virtualTopology.xml if it "
        "exists.",
        Ending.EITHER,
    ),
    Topic(
        "topology",
        r"Could not find real path of /sys/class/pci_bus|Attribute \w{1,30} of node \w{1,30} not"
        r"|too many (?:XML|Topo|nodes)|Could not find (?:NET with id|any local path|NIC for rank"
        r"|intermediate GPU|gpu rank|net id|node of type)|could not find (?:CPU close|GPU|DEV)"
        r"|No path computed|ring \d{1,3} does not (?:loop|contain)|ncclTopo\w{1,20} could not find"
        r"|Failed to find reverse path|Could not find rev link",
        "NCCL could not make sense of the machine's topology",
        "Check that /sys is mounted in the job and shows the PCI tree, and that NCCL_TOPO_FILE, if "
        "set, is for this kind of machine. NCCL_TOPO_DUMP_FILE=topo.xml shows what NCCL saw. A "
        "newer NCCL may know the hardware.",
    ),
    Topic(
        "no-path",
        r"Could not find a path for pattern",
        "The topology search found no path",
        "NCCL fell back to one channel with the GPUs in order, which works but may be slow. Check "
        "NCCL_P2P_LEVEL, NCCL_P2P_DISABLE and NCCL_TOPO_FILE, and that /sys shows the PCI tree.",
        Ending.GOES_ON,
        at_info_level=True,
    ),
    Topic(
        "no-transport",
        r"No transport found|has no transport for|Error no transport for",
        "NCCL found no way to connect two ranks",
        "Check that NCCL_P2P_DISABLE, NCCL_SHM_DISABLE and NCCL_NET_DISABLE_INTRA together do not "
        "rule out every way, and that both ranks have a network.",
    ),
    Topic(
        "amd-settings",
        r'Missing "iommu=pt"|NUMA auto balancing enabled|HSA_FORCE_FINE_GRAIN_PCIE'
        r"|HSA_NO_SCRATCH_RECLAIM",
        "RCCL advises another setting for this machine",
        "The message names it. RCCL runs without it, but may be slow or hang.",
        Ending.GOES_ON,
    ),
)
