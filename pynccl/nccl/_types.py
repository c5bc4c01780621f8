"""The handles, enum types and structs of nccl.h, and the macros that initialize the structs."""

import ctypes as _c

from . import _constants

cudaStream_t = _c.c_void_p
cudaEvent_t = _c.c_void_p
ncclComm_t = _c.c_void_p
ncclWindow_t = _c.c_void_p
ncclParamHandle_t = _c.c_void_p

ncclResult_t = _c.c_int
ncclRedOp_t = _c.c_int
ncclRedOp_dummy_t = _c.c_int
ncclDataType_t = _c.c_int
ncclScalarResidence_t = _c.c_int
ncclCommMemStat_t = _c.c_int
ncclHostCftMode_t = _c.c_int
ncclNvlsHostMode_t = _c.c_int
ncclEncryptionMode_t = _c.c_int

# These three fields open every struct that may grow, and tell NCCL how much of it to read.
_PREAMBLE = (("size", _c.c_size_t), ("magic", _c.c_uint), ("version", _c.c_uint))


class ncclUniqueId(_c.Structure):
    """128 opaque bytes. `bytes(id)` and `ncclUniqueId.from_buffer_copy(data)` convert them."""

    # Not c_char as in the header: ctypes would read that as a string and stop at the first NUL.
    _fields_ = (("internal", _c.c_ubyte * _constants.NCCL_UNIQUE_ID_BYTES),)


class ncclConfig_t(_c.Structure):
    """A communicator's options. Make one with `Library.config` or `NCCL_CONFIG_INITIALIZER`."""

    _fields_ = (
        *_PREAMBLE,
        ("blocking", _c.c_int),
        ("cgaClusterSize", _c.c_int),
        ("minCTAs", _c.c_int),
        ("maxCTAs", _c.c_int),
        ("netName", _c.c_char_p),
        ("splitShare", _c.c_int),
        ("trafficClass", _c.c_int),
        ("commName", _c.c_char_p),
        ("collnetEnable", _c.c_int),
        ("CTAPolicy", _c.c_int),
        ("shrinkShare", _c.c_int),
        ("nvlsCTAs", _c.c_int),
        ("nChannelsPerNetPeer", _c.c_int),
        ("nvlinkCentricSched", _c.c_int),
        ("graphUsageMode", _c.c_int),
        ("numRmaCtx", _c.c_int),
        ("maxP2pPeers", _c.c_int),
        ("graphStreamOrdering", _c.c_int),
        ("launchOrderImplicit", _c.c_int),
        ("numRmaSig", _c.c_int),
        ("rmaEagerInit", _c.c_int),
        ("hostCftMode", _c.c_int),
        ("nvlsHostMode", _c.c_int),
    )


class _ExtensionKey(_c.Structure):
    _fields_ = (("vendorId", _c.c_int), ("optionId", _c.c_int))


class _ExtensionValue(_c.Union):
    _fields_ = (("i", _c.c_int), ("s", _c.c_char_p), ("raw", _c.c_void_p))


class ncclConfigExt_t(_c.Structure):
    """One node in a linked list of vendor options."""


ncclConfigExt_t._fields_ = (
    ("next", _c.POINTER(ncclConfigExt_t)),
    ("key", _ExtensionKey),
    ("val", _ExtensionValue),
)


class ncclCollConfig_t(_c.Structure):
    """One collective's options. Make one with `NCCL_COLLCONFIG_INITIALIZER`."""

    _fields_ = (
        *_PREAMBLE,
        ("ext", _c.POINTER(ncclConfigExt_t)),
        ("minCTAs", _c.c_int),
        ("maxCTAs", _c.c_int),
        ("nvlsCTAs", _c.c_int),
        ("cgaClusterSize", _c.c_int),
        ("algSelection", _c.c_char_p),
        ("forceAlgSelection", _c.c_int),
        ("CTAPolicy", _c.c_int),
        ("userProfilerTag", _c.c_uint64),
        ("launchCompletionEvent", cudaEvent_t),
    )


class ncclSimInfo_t(_c.Structure):
    """What `ncclGroupSimulateEnd` fills in. Make one with `NCCL_SIM_INFO_INITIALIZER`."""

    _fields_ = (*_PREAMBLE, ("estimatedTime", _c.c_float))


class ncclEncryptionConfig_t(_c.Structure):
    """What `ncclSetEncryption` takes. Make one with `NCCL_ENCRYPTION_CONFIG_INITIALIZER`."""

    _fields_ = (*_PREAMBLE, ("mode", _c.c_int), ("psk", _c.c_char_p))


class ncclWaitSignalDesc_t(_c.Structure):
    """One signal for `ncclWaitSignal` to wait for."""

    _fields_ = (("opCnt", _c.c_int), ("peer", _c.c_int), ("sigIdx", _c.c_int), ("ctx", _c.c_int))


def _initialize(struct: _c.Structure, *, magic: int = _constants.NCCL_API_MAGIC) -> None:
    """Fill in the preamble and mark every int as unset, which for NCCL is INT_MIN and not 0."""
    struct.size = _c.sizeof(struct)
    struct.magic = magic
    struct.version = _constants.NCCL_VERSION_CODE
    for field in struct._fields_:
        if field[1] is _c.c_int:
            setattr(struct, field[0], _constants.NCCL_CONFIG_UNDEF_INT)


def NCCL_CONFIG_INITIALIZER() -> ncclConfig_t:
    """A new `ncclConfig_t` with every option unset."""
    config = ncclConfig_t()
    _initialize(config)
    return config


def NCCL_COLLCONFIG_INITIALIZER() -> ncclCollConfig_t:
    """A new `ncclCollConfig_t` with NCCL's defaults."""
    config = ncclCollConfig_t()
    _initialize(config)
    config.forceAlgSelection = 1
    return config


def NCCL_SIM_INFO_INITIALIZER() -> ncclSimInfo_t:
    """A new `ncclSimInfo_t` with no estimate yet."""
    info = ncclSimInfo_t()
    _initialize(info, magic=0x74685283)
    info.estimatedTime = _constants.NCCL_UNDEF_FLOAT
    return info


def NCCL_ENCRYPTION_CONFIG_INITIALIZER() -> ncclEncryptionConfig_t:
    """A new `ncclEncryptionConfig_t` with encryption off."""
    config = ncclEncryptionConfig_t()
    _initialize(config)
    config.mode = _constants.NCCL_ENCRYPTION_MODE_NONE
    return config
