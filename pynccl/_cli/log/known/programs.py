"""What the programs above NCCL print when they fail: PyTorch, pynccl and the launchers."""

from __future__ import annotations

from .topic import Ending, Role, Topic

_KILLED = r"(?:was killed by signal SIG(?:{0})\b|failed \(exitcode: -(?:{1})\))"

# These stand before NCCL's topics, because they may quote words like "Connection reset by peer".
SPECIFIC = (
    Topic(
        "watchdog-timeout",
        r"Watchdog caught collective operation timeout|timed out in blocking wait"
        r"|Caught collective operation timeout",
        "A call timed out in PyTorch",
        "A call waits for every rank. Look for one that was elsewhere: slow, crashed, or in "
        "another call. If all were in the same call, suspect the network. "
        "TORCH_NCCL_TRACE_BUFFER_SIZE=2000 with TORCH_NCCL_DUMP_ON_TIMEOUT=1 records each rank's "
        "last calls.",
        waits=True,
    ),
    Topic(
        "watchdog-timeout",
        r"Received a (?:global )?(?:dump|timeout) signal|Timeout at NCCL work",
        "A call timed out in PyTorch",
        "Pass the output of all ranks: the one that timed out names the call.",
        role=Role.EFFECT,
    ),
    Topic(
        "watchdog-stuck",
        r"watchdog got stuck for|Heartbeat monitor timed out",
        "PyTorch's watchdog thread got stuck",
        "A CUDA or NCCL call blocked it, or another thread held the GIL. `py-spy dump --native` on "
        "a hanging rank shows where. If it was only slow, raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC.",
        waits=True,
    ),
    Topic(
        "mismatch",
        r"Detected mismatch between collectives|DDP expects same model across all ranks",
        "PyTorch found that the ranks made different calls",
        "Every rank must build the same model and make the same collectives in the same order.",
    ),
    Topic(
        "bind-failed",
        r"Error: .{0,80}server socket has failed to (?:listen|bind)|Error: Address already in use",
        "The port for PyTorch's store is taken",
        "Choose another MASTER_PORT, or end the job that has it.",
    ),
    Topic(
        "store-timeout",
        r"client socket has timed out|Timed out (?:after|initializing process group in store)"
        r"|(?:Error|via store key).{0,300}(?:[sS]ocket Timeout|wait timeout after)",
        "Ranks did not meet at PyTorch's store in time",
        "A rank did not start, was late for its first call, or cannot reach MASTER_ADDR and "
        "MASTER_PORT. Check those and WORLD_SIZE, and read rank 0's output.",
        waits=True,
    ),
    Topic(
        "store-lost",
        r"DistNetworkError|retrieving ncclUniqueId from|Failed to check the \"should dump\" flag",
        "A rank lost its connection to PyTorch's store",
        "The store runs in rank 0 or its launcher, which has probably exited. Read its output.",
        role=Role.EFFECT,
    ),
    Topic(
        "barrier-device",
        r"using GPU \d{1,4} (?:to perform barrier )?as device",
        "PyTorch guessed a rank's GPU",
        "A wrong guess hangs the job. Pass device_id= to init_process_group.",
        Ending.GOES_ON,
    ),
    Topic(
        "pynccl-mismatch",
        r"^pynccl\.MismatchError",
        "pynccl found that the ranks' calls do not belong together",
        "Every rank must make the same collectives in the same order, and each send needs its "
        "recv. comm.history() lists a rank's latest calls.",
    ),
    Topic(
        "pynccl-timeout",
        r"^pynccl\.CommTimeoutError|^pynccl: init timed out",
        "A wait in pynccl timed out",
        "Look at what the missing rank was doing. If the message names none, run with "
        "PYNCCL_CHECK=1. If the rank was only slow, raise PYNCCL_TIMEOUT.",
        waits=True,
    ),
    Topic(
        "pynccl-peer-lost",
        r"^pynccl\.PeerLostError",
        "pynccl lost a rank",
        "The cause is on the lost rank, so read its output. If it printed nothing, look for the "
        "out-of-memory killer (dmesg) or the job's time limit.",
        role=Role.EFFECT,
    ),
    Topic(
        "nccl-error",
        r"^pynccl\.NcclError",
        "An NCCL call failed in pynccl",
        "NCCL's own warning gives the reason. NCCL_DEBUG=INFO prints it, with what led to it.",
        role=Role.ECHO,
    ),
    Topic(
        "killed",
        r"oom[-_]kill",
        "A process was killed for lack of CPU memory",
        "Ask Slurm for more (--mem), or use less, for instance with fewer data-loading workers.",
    ),
    Topic(
        "killed",
        _KILLED.format("KILL", "9"),
        "A rank was killed",
        "SIGKILL usually comes from the out-of-memory killer: check dmesg and the job's memory "
        "limit.",
    ),
    Topic(
        "crashed",
        _KILLED.format("SEGV|ILL|FPE", "11|4|8"),
        "A rank crashed",
        "`python -X faulthandler` prints where.",
    ),
    Topic(
        "crashed",
        _KILLED.format("BUS", "7"),
        "A rank crashed with a bus error",
        "Most often /dev/shm is full (Docker: --shm-size=1g), or a mapped file was changed.",
    ),
    Topic(
        "cancelled",
        r"CANCELLED AT \S{1,30} DUE TO (?:TIME LIMIT|PREEMPTION|NODE FAILURE)",
        "Slurm ended the job",
        "The message says why. If the job was hanging until then, look at each rank's last lines.",
        waits=True,
    ),
)

# These stand last, and take what no other topic has.
GENERAL = (
    Topic(
        "nccl-error",
        r"NCCL (?:[eE]rror|exception)|^nccl\w{1,20}(?:Error|Usage|Argument):"
        r"|Test NCCL failure|NCCL operation "
        r"|NCCL communicator (?:was aborted|encountered error)",
        "An NCCL call failed",
        "NCCL's own warning gives the reason. NCCL_DEBUG=INFO prints it, with what led to it.",
        role=Role.ECHO,
    ),
    Topic(
        "pynccl-error",
        r"^pynccl\.\w{0,20}Error:",
        "pynccl raised an error",
        "`pynccl doctor` checks the installation, and docs/troubleshooting.md lists the messages.",
    ),
    Topic(
        "rank-exited",
        r"^pynccl run: |failed \(exitcode: ",
        "A rank ended with an error",
        "Its own output, usually a traceback, says why.",
        role=Role.EXIT,
    ),
    Topic(
        "rank-raised",
        r"",
        "A rank raised an exception",
        "Its traceback stands above that line. The other ranks then time out or lose their "
        "connection to this one.",
        place="^traceback$",
    ),
    Topic(
        "torch-failed",
        r"watchdog thread terminated with exception|detected by watchdog|operations have failed"
        r"|taking the entire process down|Terminating the process|Dist\w{1,10}Error",
        "PyTorch's process group failed",
        "Look for an earlier error, in the output of all ranks.",
        role=Role.ECHO,
    ),
)
