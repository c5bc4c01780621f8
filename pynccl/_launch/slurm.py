"""Slurm's names for its nodes, which need not be names that the network knows."""

from __future__ import annotations

import re
import subprocess


def first_node(nodes: str) -> str:
    """The first name in a Slurm host list: "gpu[07-09,12],login" gives "gpu07"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def node_address(node: str, timeout: float) -> str | None:
    """The node's NodeAddr, at which Slurm itself reaches it; None if Slurm does not say.

    This asks the cluster's one controller, so it is not for every rank of every job.
    """
    try:
        shown = subprocess.run(
            ["scontrol", "show", "node", node],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"\bNodeAddr=(\S+)", shown)
    return found[1] if found else None
