"""Which NCCL release brought each function and each field of `ncclConfig_t`."""

from __future__ import annotations

OLDEST = 21800

# Anything not listed is in the oldest supported release. A patch number of 0 stands for the first
# release of that series.
_ADDED = {
    21900: "ncclMemAlloc ncclMemFree ncclCommRegister ncclCommDeregister",
    22200: "ncclGroupSimulateEnd",
    22300: "ncclCommInitRankScalable",
    22400: "ncclResetDebugInit",
    22600: "trafficClass",
    22700: """ncclCommShrink ncclCommWindowRegister ncclCommWindowDeregister
              commName collnetEnable CTAPolicy shrinkShare nvlsCTAs""",
    22800: "ncclAlltoAll ncclGather ncclScatter nChannelsPerNetPeer nvlinkCentricSched",
    22807: "ncclCommRevoke",
    22900: """ncclCommGetUniqueId ncclCommGrow ncclWinGetUserPtr
              ncclPutSignal ncclSignal ncclWaitSignal graphUsageMode numRmaCtx""",
    22907: "ncclCommSuspend ncclCommResume ncclCommMemStats",
    23000: "maxP2pPeers",
    23004: """ncclParamBind ncclParamGet ncclParamGetStr
              ncclParamGetI8 ncclParamGetI16 ncclParamGetI32 ncclParamGetI64
              ncclParamGetU8 ncclParamGetU16 ncclParamGetU32 ncclParamGetU64
              ncclParamGetParameter ncclParamGetAllParameterKeys ncclParamDumpAll""",
    23007: "graphStreamOrdering",
    23100: """ncclAllReduceConfig ncclBroadcastConfig ncclReduceConfig ncclAllGatherConfig
              ncclReduceScatterConfig ncclAlltoAllConfig ncclGatherConfig ncclScatterConfig
              launchOrderImplicit numRmaSig rmaEagerInit hostCftMode""",
    23200: "ncclSetEncryption nvlsHostMode",
}
_SINCE = {name: version for version, names in _ADDED.items() for name in names.split()}


def since(name: str) -> int:
    """The version code from which a function or config field exists."""
    return _SINCE.get(name, OLDEST)


def version_text(code: int) -> str:
    """Spell a version code: 23207 is "2.32.7". Up to 2.8 the codes had four digits."""
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def release_text(code: int) -> str:
    """Spell a gate: "2.28" for a whole series, "2.28.7" for a release within one."""
    return version_text(code).removesuffix(".0")
