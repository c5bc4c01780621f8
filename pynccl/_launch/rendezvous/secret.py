"""The secret with which ranks that meet over TCP prove to each other that they are one user's."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from ..._errors import Error

_SHORTEST = 16  # characters. Whoever overhears a proof can try guesses at leisure.
REMEDY = (
    "Set PYNCCL_SECRET to one long random text on all machines, or give them all the same "
    "file, as a shared home folder does."
)


def source() -> str:
    """Where the secret comes from: the variable's name, or a path."""
    return "PYNCCL_SECRET" if os.environ.get("PYNCCL_SECRET") else str(_path())


def load(*, create: bool = True) -> bytes:
    """The secret. Without `create`, a file that does not exist yet is a FileNotFoundError."""
    secret = os.fsencode(os.environ.get("PYNCCL_SECRET", "")) or _read(_path(), create=create)
    secret = secret.removeprefix(b"\xef\xbb\xbf").strip()  # what editors add
    if len(secret) < _SHORTEST:
        raise Error(
            f"the secret in {source()} has fewer than {_SHORTEST} characters, so it could be "
            "guessed. Use the output of `openssl rand -hex 32`."
        )
    return secret


def _path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME", "")
    return Path(
        folder if os.path.isabs(folder) else os.path.expanduser("~/.config"), "pynccl/secret"
    )


def _read(path: Path, *, create: bool) -> bytes:
    try:
        if not path.is_absolute():
            raise OSError("this user has no home folder")
        if create and not path.exists():
            _create(path)
        mode, secret = path.stat().st_mode, path.read_bytes()
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            raise
        raise Error(
            f"ranks that meet over TCP need a secret, and {path} cannot be read or made: "
            f"{error.strerror or error}. {REMEDY}"
        ) from None
    if mode & 0o077:
        raise Error(
            f"other users can use the secret in {path}, whose mode is {mode & 0o777:o}. Delete it, "
            "and pynccl makes a new one; or, if nobody can have read it, run `chmod 600` on it. "
            "Where its mode cannot be changed, set PYNCCL_SECRET instead."
        )
    return secret


def _create(path: Path) -> None:
    """Several machines may try at once. A link appears whole, and only for the first of them."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # its mode is 600
        draft.write(secrets.token_hex(32) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
