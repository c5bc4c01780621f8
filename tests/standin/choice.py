"""Which NCCL a test gets on the stand-in driver.

PYNCCL_TEST_NCCL sets the default for a whole run. It holds "wheel", and then, if wanted, a release
and a transport (peer-access, shared-memory or sockets):

    PYNCCL_TEST_NCCL="wheel 2.28.9 sockets" pytest tests/conformance
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

from . import wheel

NEEDS_STANDIN = "watches or steers the stand-in NCCL, and this is NVIDIA's"
TRANSPORTS = {
    "peer-access": {},
    "shared-memory": {"peer_access": False},
    "sockets": {"sockets": True},
}


class Choice(NamedTuple):
    library: str = "standin"
    version: int | None = None
    peer_access: bool = True
    sockets: bool = False
    why_not: str | None = None


def skip(reason: str) -> NoReturn:
    import pytest  # late, since most child processes need none of it

    pytest.skip(reason)


def default_choice() -> Choice:
    text = os.getenv("PYNCCL_TEST_NCCL") or "standin"
    library, *words = text.split()
    choice = Choice(library)
    releases = {wheel.release_name(version): version for version in wheel.FOLDERS}
    for word in words:
        if word in TRANSPORTS:
            choice = choice._replace(**TRANSPORTS[word])
        elif word in releases:
            choice = choice._replace(version=releases[word])
        else:
            known = ", ".join([*releases, *TRANSPORTS])
            raise ValueError(f"PYNCCL_TEST_NCCL={text!r}: {word!r} is not one of {known}")
    return choice


def choose(
    *,
    library: str | None = None,
    peer_access: bool | None = None,
    sockets: bool | None = None,
    nccl_version: int | None = None,
    remote_errors: bool = False,
    faults: Iterable[Any] = (),
    **options_of_the_driver: Any,
) -> Choice:
    """A test that names its library gets nothing from PYNCCL_TEST_NCCL."""
    choice = Choice(library) if library else default_choice()
    if choice.library not in ("standin", "wheel"):
        raise ValueError(f'the library is "standin" or "wheel", not {choice.library!r}')
    given = {"version": nccl_version, "peer_access": peer_access, "sockets": sockets}
    choice = choice._replace(**{name: value for name, value in given.items() if value is not None})
    if choice.library == "standin":
        return choice
    if remote_errors or any(fault.call.startswith("nccl") for fault in faults):
        return choice._replace(why_not=NEEDS_STANDIN)
    return choice._replace(why_not=wheel.why_not(choice.version or wheel.PINNED))
