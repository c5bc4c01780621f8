"""Which plans a peer that is not pynccl can follow: those that are one NCCL call."""

from __future__ import annotations

from .plan import Plan
from .steps import FUNCTIONS

_REMEDIES = {
    "barrier": "call all_reduce on one number, as the peers do",
    "split": "make another communicator, with a unique id of its own",
}


def refuse_unless_plain(plan: Plan) -> None:
    """Work on this rank alone, before or after the call, is no concern of the peers."""
    signature = plan.signature
    name = signature.transfer if signature.name == "send_recv" else signature.name
    function = FUNCTIONS.get(name or "")
    natives = [native for each in plan.steps.rounds for native in each.natives]
    if function is None:
        why = f"NCCL has no {signature.name}"
        why = "it first asks the other ranks" if signature.name == "split" else why
        remedy = _REMEDIES.get(signature.name, "build it from NCCL's collectives, send and recv")
    elif signature.shape is None:
        why, remedy = "pynccl packs a tree's leaves together", "pass one array at a time"
    elif "axis=" in signature.detail:
        why, remedy = "NCCL cuts and joins only along axis 0", "move that axis to the front"
    elif [native.function for native in natives] == [function]:
        return
    elif signature.op is None:
        why, remedy = f"this cannot be one {function} here", "use send and recv in a group"
    elif signature.detail == "deterministic":
        why, remedy = "NCCL does not reduce in rank order", "turn deterministic mode off"
    else:
        why = f"{function} cannot do op {signature.op!r} on {signature.dtype} here"
        remedy = "use a dtype that NCCL has, and the name of one of its ops"
    raise ValueError(f"with handshake=False each call must be one NCCL call, and {why}; {remedy}")
