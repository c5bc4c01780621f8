"""CUDA, the driver and the links between GPUs. RCCL prints the same, with HIP for Cuda."""

from __future__ import annotations

from .topic import Ending, Topic

# NCCL's spelling and PyTorch's, and then pynccl's, which names the call in between
_FAILED = r"(?:(?:Cuda|CUDA|HIP|Hip) (?:failure|error)|CudaError).{0,200}"
_NCCL_FAILED = r"(?:Cuda|HIP|Hip) failure"

TOPICS = (
    Topic(
        "shutting-down",
        _FAILED + "driver shutting down",
        "NCCL was still in use when the process exited",
        "Results are not affected. Destroy the communicators before the program ends.",
        Ending.GOES_ON,
    ),
    Topic(
        "driver-too-old",
        r"CUDA driver version is insufficient|CUDA Driver version found is"
        r"|CUDA driver is a stub library|requires CUDA driver|installed CUDA driver (?:is older|<)",
        "The CUDA driver is missing, or too old for this NCCL",
        "Check that nvidia-smi works where the job runs (Docker needs --gpus). If it does, update "
        "the driver or install an NCCL built for the CUDA version that it shows.",
    ),
    Topic(
        "driver-mismatch",
        r"[dD]river/library version mismatch|unsupported display driver"
        r"|forward compatibility was attempted",
        "The driver's libraries do not match its kernel module",
        "The driver was updated without a reboot, or a container brings its own libcuda (look for "
        "cuda/compat in LD_LIBRARY_PATH). Reboot the machine, or remove that copy.",
    ),
    Topic(
        "no-kernel-image",
        _FAILED + r"(?:named symbol not found|no kernel image|invalid device function"
        r"|invalid kernel file|unsupported toolchain|device kernel image is invalid)",
        "The library was not built for this GPU",
        "It has no kernels that this GPU and driver can run. Install a build for the GPU's compute "
        "capability (`nvidia-smi --query-gpu=compute_cap --format=csv`). If you built NCCL "
        "yourself, add the GPU to NVCC_GENCODE.",
    ),
    Topic(
        "gpu-fault",
        _FAILED + r"(?:uncorrectable (?:ECC|NVLink)|[iI]nvalid access of peer GPU memory)"
        r"|GPU is lost|fallen off the bus",
        "A GPU or an NVLink has a hardware fault",
        "Look for Xid lines in that machine's kernel log (dmesg), and run `nvidia-smi -q`. Keep "
        "the machine out of jobs until the GPU has been reset or replaced.",
    ),
    Topic(
        "fabric-manager",
        _FAILED + "system not yet initialized",
        "The NVSwitches are not ready",
        "Start nvidia-fabricmanager on that machine. Its version must be the driver's.",
    ),
    Topic(
        "out-of-memory",
        r"(?:CUDA|HIP) (?:error: )?out of memory|CudaError.{0,200}out of memory",
        "A rank ran out of GPU memory",
        "Use less of it, for instance with a smaller batch, and look for other processes on the "
        "GPU. The other ranks then time out or lose their connection to this one.",
    ),
    Topic(
        "out-of-memory",
        _NCCL_FAILED + r".{0,12}'out of memory|Failed to CUDA (?:malloc|calloc)",
        "NCCL could not allocate memory",
        "NCCL allocates buffers when it first connects, which may be long after init. Leave it "
        "room, and look for other processes on the GPU. A warning just before may give another "
        "cause.",
    ),
    Topic(
        "out-of-memory",
        r"Failed to CUDA host alloc",
        "NCCL could not allocate pinned CPU memory",
        "Check the job's memory limit and `ulimit -l`. In a container or a virtual machine without "
        "NUMA support, try NCCL_CUMEM_HOST_ENABLE=0.",
    ),
    Topic(
        "kernel-fault",
        _FAILED + r"(?:illegal (?:memory access|instruction)|device-side assert|misaligned address"
        r"|unspecified launch failure|launch timed out)",
        "A kernel crashed on the GPU",
        "CUDA reports the fault at a later call, so the cause is often in other code than NCCL. "
        "CUDA_LAUNCH_BLOCKING=1 or compute-sanitizer finds it. Also check that every buffer is as "
        "long as its call says, and look for Xid lines in the kernel log.",
    ),
    Topic(
        "cuda-failure",
        _FAILED + r"(?:invalid device ordinal|no CUDA-capable device|busy or unavailable)",
        "A rank asked for a GPU that it cannot use",
        "Check CUDA_VISIBLE_DEVICES, and start no more ranks on a machine than it has GPUs. A GPU "
        "in exclusive mode (`nvidia-smi -q -d COMPUTE`) takes only one process.",
    ),
    Topic(
        "graph-capture",
        _FAILED + r"(?:stream is capturing|during capture)|captured by the same graph"
        r"|can be CUDA graph captured|in graph mode while|captured by the expected graph",
        "A call does not fit the capture of a CUDA graph",
        "Make each call once before the capture, so that NCCL has connected. Within a group, "
        "either capture all streams in one graph or none.",
    ),
    Topic(
        "nvls-failed",
        r"Failed to bind NVLink SHARP|not compatible with NCCL_NVLS",
        "NVLink SHARP (NVLS) could not be set up",
        "Check the Fabric Manager and the NVSwitches. NCCL_NVLS_ENABLE=0 runs without it.",
        at_info_level=True,
        if_survived="NCCL went on without it, which may be slower.",
    ),
    Topic(
        "nvls-failed",
        _NCCL_FAILED,
        "NVLink SHARP (NVLS) could not be set up",
        "NCCL_NVLS_ENABLE=0 runs without it. To mend it, check the Fabric Manager's log; it may "
        "need a restart, after the GPUs have been reset.",
        place=r"nvls",
    ),
    Topic(
        "mnnvl-failed",
        r"MNNVL .{0,30}(?:available but not working|is not supported)",
        "NVLink between machines (MNNVL) does not work",
        "Check the IMEX service (`nvidia-imex-ctl -N`), and that the job sees a channel in "
        "/dev/nvidia-caps-imex-channels. NCCL_MNNVL_ENABLE=0 uses the network instead.",
    ),
    *(
        Topic(
            "p2p-failed",
            pattern,
            "A GPU could not map another's memory",
            "Ranks on one machine must see each other's GPUs, and in containers share the IPC and "
            "process namespaces. Try NCCL_CUMEM_ENABLE=0. NCCL_P2P_DISABLE=1 avoids it, at a cost "
            "in speed. On AMD GPUs, try HSA_ENABLE_IPC_MODE_LEGACY=0.",
            place=place,
        )
        for pattern, place in (
            (r"failed to peer with|IpcGetMemHandle failed|(?:open|get) CUDA IPC handle", ""),
            (_FAILED + r"(?:peer access is not supported|peer mapping resources exh)", ""),
            (_NCCL_FAILED + r" 217\b", ""),  # the code of the first of those
            (_NCCL_FAILED, r"p2p\.c"),
        )
    ),
    Topic(
        "cumem-failed",
        _NCCL_FAILED,
        "CUDA refused memory that NCCL shares between processes",
        "This is common in containers and virtual machines without NUMA support, and under WSL. "
        "Try NCCL_CUMEM_HOST_ENABLE=0, then NCCL_CUMEM_ENABLE=0. In Docker, --cap-add SYS_NICE "
        "may be enough.",
        place=r"\b(?:alloc\.h|allocator\.cc|shm\.cc|shmutils\.cc)",
    ),
    Topic(
        "cuda-failure",
        _NCCL_FAILED + r"|Failed to (?:find CUDA library|load CUDA)|PFN functions not found",
        "NCCL could not start the CUDA driver",
        "Check that nvidia-smi works where the job runs, that libcuda.so is on the library path, "
        "and that the process was not forked from one that had used a GPU.",
        Ending.EITHER,
        place=r"cudawrap",
    ),
    Topic(
        "cuda-failure",
        _NCCL_FAILED,
        "CUDA refused to launch NCCL's kernel",
        "Check that the stream and the buffers belong to the communicator's GPU, and that this "
        "NCCL was built for that GPU and a CUDA version that the driver supports. CUDA also "
        "reports here the faults of earlier kernels; CUDA_LAUNCH_BLOCKING=1 helps to find those.",
        place=r"enqueue\.c",
    ),
    Topic(
        "cuda-failure",
        _NCCL_FAILED,
        "A CUDA call failed inside NCCL",
        "Check that a small CUDA program runs on that GPU, that the driver supports the CUDA "
        "version that NCCL was built for, and the kernel log for Xid lines.",
    ),
    Topic(
        "nvml-failed",
        r"^nvml\w{1,40}\(.{0,60}\) failed|NVML failure|Failed to open libnvidia-ml",
        "NCCL could not query the GPUs through NVML",
        "Check that nvidia-smi lists every GPU of that machine: one broken GPU is enough, even if "
        "the job does not use it. A container needs the `utility` driver capability.",
    ),
    Topic(
        "duplicate-gpu",
        r"Duplicate GPU detected|Multiple [rR]anks (?:detected|are) using the same GPU",
        "Two ranks are on the same GPU",
        "NCCL needs a GPU for each rank. Select the device by local rank before making the "
        "communicator, check CUDA_VISIBLE_DEVICES, and start no more ranks on a node than it has "
        "GPUs. From 2.30, NCCL_MULTI_RANK_GPU_ENABLE=1 allows sharing, as an experiment.",
    ),
    Topic(
        "p2p-disabled",
        r"P2P is disabled between NVLINK",
        "Two GPUs joined by NVLink cannot reach each other's memory",
        "That points to a hardware fault: check `nvidia-smi nvlink -s` and `nvidia-smi topo -p2p "
        "r`. NCCL_IGNORE_DISABLED_P2P=1 runs anyway, more slowly.",
        at_info_level=True,
    ),
    Topic(
        "p2p-disabled",
        r"P2P is disabled between",
        "Two connected GPUs cannot reach each other's memory",
        "Their data takes a slower way. That is normal for many consumer GPUs. "
        "`nvidia-smi topo -p2p r` shows the pairs.",
        Ending.GOES_ON,
        at_info_level=True,
    ),
)
