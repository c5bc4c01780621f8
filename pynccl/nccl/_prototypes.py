"""The argument and result types of every host function of nccl.h.

Without argument types ctypes would cut a bare Python int, so any address, to 32 bits.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import partial
from typing import Any

from .._glue import convert_pointer
from . import _types


class Pointer:
    """A `target*` parameter: whatever `ctypes.POINTER(target)` accepts, or an address as an int."""

    def __init__(self, target: Any) -> None:
        self.target = target
        # No Python runs in this, because ctypes would turn a Ctrl-C there into an ArgumentError.
        self.from_param = partial(convert_pointer, c_void_p, ctypes.POINTER(target).from_param)

    def __repr__(self) -> str:
        return f"Pointer({self.target.__name__})"


_buffer = c_void_p
_count = c_size_t
_rank = c_int
_flags = c_int
_dtype = _types.ncclDataType_t
_op = _types.ncclRedOp_t
_comm = _types.ncclComm_t
_stream = _types.cudaStream_t
_window = _types.ncclWindow_t
_id = _types.ncclUniqueId
_parameter = _types.ncclParamHandle_t
_config = Pointer(_types.ncclConfig_t)

# Each of these has a twin, such as ncclAllReduceConfig, that takes a ncclCollConfig_t* as well.
_COLLECTIVES = {
    "ncclAllReduce": (_buffer, _buffer, _count, _dtype, _op, _comm, _stream),
    "ncclReduce": (_buffer, _buffer, _count, _dtype, _op, _rank, _comm, _stream),
    "ncclReduceScatter": (_buffer, _buffer, _count, _dtype, _op, _comm, _stream),
    "ncclBroadcast": (_buffer, _buffer, _count, _dtype, _rank, _comm, _stream),
    "ncclAllGather": (_buffer, _buffer, _count, _dtype, _comm, _stream),
    "ncclAlltoAll": (_buffer, _buffer, _count, _dtype, _comm, _stream),
    "ncclGather": (_buffer, _buffer, _count, _dtype, _rank, _comm, _stream),
    "ncclScatter": (_buffer, _buffer, _count, _dtype, _rank, _comm, _stream),
}

ARGUMENTS: dict[str, tuple[Any, ...]] = {
    # The library
    "ncclGetVersion": (Pointer(c_int),),
    "ncclGetErrorString": (_types.ncclResult_t,),
    "ncclGetLastError": (_comm,),
    "ncclResetDebugInit": (),
    "ncclSetEncryption": (Pointer(_types.ncclEncryptionConfig_t),),
    # Making communicators
    "ncclGetUniqueId": (Pointer(_id),),
    "ncclCommInitRank": (Pointer(_comm), c_int, _id, _rank),
    "ncclCommInitRankConfig": (Pointer(_comm), c_int, _id, _rank, _config),
    "ncclCommInitRankScalable": (Pointer(_comm), c_int, _rank, c_int, Pointer(_id), _config),
    "ncclCommInitAll": (Pointer(_comm), c_int, Pointer(c_int)),
    "ncclCommSplit": (_comm, c_int, c_int, Pointer(_comm), _config),
    "ncclCommShrink": (_comm, Pointer(_rank), c_int, Pointer(_comm), _config, _flags),
    "ncclCommGetUniqueId": (_comm, Pointer(_id)),
    "ncclCommGrow": (_comm, c_int, Pointer(_id), _rank, Pointer(_comm), _config),
    # Asking, pausing and ending them
    "ncclCommGetAsyncError": (_comm, Pointer(_types.ncclResult_t)),
    "ncclCommCount": (_comm, Pointer(c_int)),
    "ncclCommCuDevice": (_comm, Pointer(c_int)),
    "ncclCommUserRank": (_comm, Pointer(_rank)),
    "ncclCommMemStats": (_comm, _types.ncclCommMemStat_t, Pointer(ctypes.c_uint64)),
    "ncclCommSuspend": (_comm, _flags),
    "ncclCommResume": (_comm,),
    "ncclCommRevoke": (_comm, _flags),
    "ncclCommFinalize": (_comm,),
    "ncclCommDestroy": (_comm,),
    "ncclCommAbort": (_comm,),
    # Memory
    "ncclMemAlloc": (Pointer(_buffer), c_size_t),
    "ncclMemFree": (_buffer,),
    "ncclCommRegister": (_comm, _buffer, c_size_t, Pointer(c_void_p)),
    "ncclCommDeregister": (_comm, c_void_p),
    "ncclCommWindowRegister": (_comm, _buffer, c_size_t, Pointer(_window), _flags),
    "ncclCommWindowDeregister": (_comm, _window),
    "ncclWinGetUserPtr": (_comm, _window, Pointer(_buffer)),
    # Collectives
    **_COLLECTIVES,
    **{
        f"{name}Config": (*arguments, Pointer(_types.ncclCollConfig_t))
        for name, arguments in _COLLECTIVES.items()
    },
    "ncclBcast": (_buffer, _count, _dtype, _rank, _comm, _stream),
    "ncclRedOpCreatePreMulSum": (
        Pointer(_op),
        _buffer,
        _dtype,
        _types.ncclScalarResidence_t,
        _comm,
    ),
    "ncclRedOpDestroy": (_op, _comm),
    # Point to point, two-sided and one-sided
    "ncclSend": (_buffer, _count, _dtype, _rank, _comm, _stream),
    "ncclRecv": (_buffer, _count, _dtype, _rank, _comm, _stream),
    "ncclPutSignal": (
        *(_buffer, _count, _dtype, _rank, _window, c_size_t),
        *(c_int, c_int, c_uint, _comm, _stream),
    ),
    "ncclSignal": (_rank, c_int, c_int, c_uint, _comm, _stream),
    "ncclWaitSignal": (c_int, Pointer(_types.ncclWaitSignalDesc_t), _comm, _stream),
    # Groups
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclGroupSimulateEnd": (Pointer(_types.ncclSimInfo_t),),
    # NCCL's own parameters
    "ncclParamBind": (Pointer(_parameter), c_char_p),
    "ncclParamGetI8": (_parameter, Pointer(ctypes.c_int8)),
    "ncclParamGetI16": (_parameter, Pointer(ctypes.c_int16)),
    "ncclParamGetI32": (_parameter, Pointer(ctypes.c_int32)),
    "ncclParamGetI64": (_parameter, Pointer(ctypes.c_int64)),
    "ncclParamGetU8": (_parameter, Pointer(ctypes.c_uint8)),
    "ncclParamGetU16": (_parameter, Pointer(ctypes.c_uint16)),
    "ncclParamGetU32": (_parameter, Pointer(ctypes.c_uint32)),
    "ncclParamGetU64": (_parameter, Pointer(ctypes.c_uint64)),
    "ncclParamGetStr": (_parameter, Pointer(c_char_p)),
    "ncclParamGet": (_parameter, c_void_p, c_int, Pointer(c_int)),
    "ncclParamGetParameter": (c_char_p, Pointer(c_char_p), Pointer(c_int)),
    "ncclParamGetAllParameterKeys": (Pointer(ctypes.POINTER(c_char_p)), Pointer(c_int)),
    "ncclParamDumpAll": (),
}

# Every other function returns ncclResult_t.
OTHER_RESULTS: dict[str, Any] = {
    "ncclGetErrorString": c_char_p,
    "ncclGetLastError": c_char_p,
    "ncclResetDebugInit": None,
    "ncclParamDumpAll": None,
}
