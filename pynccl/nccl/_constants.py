"""The macros and enum members of nccl.h. Members are plain ints, as they are in C."""

_INT_MIN = -(2**31)
_INT_MAX = 2**31 - 1


def NCCL_VERSION(major: int, minor: int, patch: int) -> int:
    """The integer code of a version, as `ncclGetVersion` gives it."""
    return major * (1000 if major <= 2 and minor <= 8 else 10000) + minor * 100 + patch


# The header that this binding follows. The loaded library's version is `Library.version`.
NCCL_MAJOR = 2
NCCL_MINOR = 32
NCCL_PATCH = 7
NCCL_SUFFIX = ""
NCCL_VERSION_CODE = NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH)

NCCL_API_MAGIC = 0xCAFEBEEF
NCCL_COMM_NULL = None
NCCL_UNIQUE_ID_BYTES = 128
NCCL_CONFIG_UNDEF_INT = _INT_MIN
NCCL_CONFIG_UNDEF_PTR = None
NCCL_UNDEF_FLOAT = -1.0
NCCL_SPLIT_NOCOLOR = -1

NCCL_WIN_DEFAULT = 0x00
NCCL_WIN_COLL_SYMMETRIC = 0x01
NCCL_WIN_STRICT_ORDERING = 0x02
NCCL_WIN_GIN_ONLY = 0x04
NCCL_WIN_CFT_COUNTED = 0x08
NCCL_WIN_REQUIRED_ALIGNMENT = 4096

NCCL_CTA_POLICY_DEFAULT = 0x00
NCCL_CTA_POLICY_EFFICIENCY = 0x01
NCCL_CTA_POLICY_ZERO = 0x02

NCCL_SHRINK_DEFAULT = 0x00
NCCL_SHRINK_ABORT = 0x01
NCCL_REVOKE_DEFAULT = 0x00
NCCL_SUSPEND_MEM = 0x01

# ncclResult_t
ncclSuccess = 0
ncclUnhandledCudaError = 1
ncclSystemError = 2
ncclInternalError = 3
ncclInvalidArgument = 4
ncclInvalidUsage = 5
ncclRemoteError = 6
ncclInProgress = 7
ncclTimeout = 8  # NCCL 2.30
ncclNumResults = 9

# ncclRedOp_t. Operations made by ncclRedOpCreatePreMulSum lie between the last two.
ncclSum = 0
ncclProd = 1
ncclMax = 2
ncclMin = 3
ncclAvg = 4
ncclNumOps = 5
ncclMaxRedOp = _INT_MAX

# ncclRedOp_dummy_t
ncclNumOps_dummy = 5

# ncclDataType_t
ncclInt8 = ncclChar = 0
ncclUint8 = 1
ncclInt32 = ncclInt = 2
ncclUint32 = 3
ncclInt64 = 4
ncclUint64 = 5
ncclFloat16 = ncclHalf = 6
ncclFloat32 = ncclFloat = 7
ncclFloat64 = ncclDouble = 8
ncclBfloat16 = 9
ncclFloat8e4m3 = 10  # NCCL 2.24
ncclFloat8e5m2 = 11  # NCCL 2.24
ncclNumTypes = 12

# ncclScalarResidence_t
ncclScalarDevice = 0
ncclScalarHostImmediate = 1

# ncclCommMemStat_t
ncclStatGpuMemSuspend = 0
ncclStatGpuMemSuspended = 1
ncclStatGpuMemPersist = 2
ncclStatGpuMemTotal = 3

# ncclHostCftMode_t
ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT
ncclHostCftEnable = 1
ncclHostCftDisable = 2
ncclHostCftFallback = 3

# ncclNvlsHostMode_t
ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT
ncclNvlsHostModeEnable = 0
ncclNvlsHostModeDisableTransport = 1 << 0
ncclNvlsHostModeDisableSymmetricMultimem = 1 << 1
ncclNvlsHostModeDisable = _INT_MAX

# ncclEncryptionMode_t
NCCL_ENCRYPTION_MODE_NONE = 0
NCCL_ENCRYPTION_MODE_PSK = 1
