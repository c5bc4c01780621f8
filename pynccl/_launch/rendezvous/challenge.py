"""Challenge and response: both ends of a TCP connection prove that they know the secret.

    server -> client    a random challenge, and nothing else
    client -> server    a challenge of its own, and its proof
    server -> client    its proof; or a refusal, if the client is of this job but has another secret

A proof is an HMAC of both challenges, so it is of no use on another connection. It also covers
which of the job's ports was used, so a program on one of them cannot pass proofs on to another.
"""

from __future__ import annotations

import hmac
import secrets

from .protocol import Message


class Challenge:
    """One end's part in that. `job` is the name of the job, which others may know."""

    def __init__(self, secret: bytes, job: str, port_index: int) -> None:
        self._secret, self._job, self._port_index = secret, ascii(job).encode(), port_index
        self._own = secrets.token_hex(16)
        self._both: tuple[str, ...] = ()

    def _sign(self, key: bytes, role: str) -> str:
        return hmac.new(
            key, ascii((role, self._port_index, self._both)).encode(), "sha256"
        ).hexdigest()

    def _is_signed(self, message: Message, name: str, key: bytes, role: str) -> bool:
        given = message.get(name, "")
        return given.isascii() and hmac.compare_digest(given, self._sign(key, role))

    # The server

    def opening(self) -> Message:
        return {"challenge": self._own}

    def judge(self, response: Message) -> Message | None:
        """The proof or the refusal to send; None for a stranger, who is told nothing."""
        self._both = self._own, response.get("challenge", "")
        if self._is_signed(response, "proof", self._secret, "client"):
            return {"proof": self._sign(self._secret, "server")}
        if self._is_signed(response, "job", self._job, "client"):
            return {"refusal": self._sign(self._job, "server")}
        return None

    # The client

    def response(self, opening: Message) -> Message:
        self._both = opening["challenge"], self._own
        proofs = {
            "proof": self._sign(self._secret, "client"),
            "job": self._sign(self._job, "client"),
        }
        return {"challenge": self._own} | proofs

    def is_proof(self, answer: Message) -> bool:
        return self._is_signed(answer, "proof", self._secret, "server")

    def is_refusal(self, answer: Message) -> bool:
        return self._is_signed(answer, "refusal", self._job, "server")
