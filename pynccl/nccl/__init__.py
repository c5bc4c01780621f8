"""NCCL's C API through ctypes, one to one and in the spelling of `nccl.h`.

Types, enum members and constants are names of this module. Functions are attributes of the
`Library` that `load()` returns.
"""

from ._constants import *  # noqa: F403
from ._library import Library as Library
from ._loader import load as load
from ._loader import load_host as load_host
from ._types import *  # noqa: F403
from ._versions import version_text as version_text
