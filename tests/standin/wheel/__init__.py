"""NVIDIA's own libnccl, from its pip wheel, on the stand-in driver.

NCCL's host code is real: bootstrap, topology search, tuning, groups, connections, proxy threads,
sockets, registration and abort. Its kernels are emulated on the CPU, and no GPU is used.

- runtime/ is the CUDA runtime that NCCL calls. runtime/redirect.c puts it in place of the one
  inside libnccl, in memory. The file is neither copied nor changed.
- kernels/ reads NCCL's work descriptors, and speaks its protocols on its connections. Start with
  kernels/kernels.h.
- nvml/ describes the GPUs to NCCL.

All three become libraries of our own. PYNCCL_NCCL_LIBRARY names the first two, which depend on
NVIDIA's and so pass on its functions.

Not emulated, and so never chosen by NCCL here: NVLink, and with it LL128 and NVLS; InfiniBand and
CollNet; the PAT algorithm; windows and their kernels. If NCCL asks for anything else that is
missing, the process ends and says what.

Leniencies, where hardware can hurt and this does not:

- Kernels always have room to run together.
- Collectives pass registered buffers through the slots like any others. Only sends write straight
  into a peer's buffer.
- The host can touch memory from `ncclMemAlloc`.
- A free by NCCL waits for its own device only.
"""

import functools
import platform
import sysconfig
from pathlib import Path

from ..compiler import HERE, OUTPUT, ROOT, build_driver, build_lock, compile_all, link_flags, make

PINNED = 23207  # in pyproject.toml
FOLDERS = {
    PINNED: Path(sysconfig.get_path("purelib")),
    22809: ROOT / ".venv-nccl-2.28.9",  # `make other-venvs` installs it
}


def release_name(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def why_not(version: int) -> str | None:
    """Why that release cannot run here, if it cannot."""
    name = release_name(version)
    if platform.machine() != "x86_64":
        return f"NVIDIA's libnccl runs on the stand-in on x86-64, not on {platform.machine()}"
    if version not in FOLDERS:
        return f"the kernels of NCCL {name} are not emulated"
    # The wheels for CUDA 12 and CUDA 13 install the same file.
    installed = [path.stem for path in FOLDERS[version].glob("nvidia_nccl_cu*.dist-info")]
    if installed != [f"nvidia_nccl_cu12-{name}"]:
        found = " and ".join(installed) or "none"
        return f"needs the wheel nvidia-nccl-cu12 {name} in {FOLDERS[version].name}, found {found}"
    return None


@functools.cache
def build(version: int) -> Path:
    """Links the library that stands in front of that release, and returns its path."""
    nccl = FOLDERS[version] / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    driver, sources, target = build_driver(), HERE / "wheel", OUTPUT / f"wheel-{version}"
    unused = "-Wno-unused-parameter"  # CUDA's prototypes have many that mean nothing here
    with build_lock():
        objects = compile_all(sources / "nvml", extra=(unused,))
        name = "libnvidia-ml.so.1"
        nvml = make(target / name, [*objects, driver, *link_flags(name)])

        objects = compile_all(sources / "runtime", extra=(unused,))
        objects += compile_all(sources / "kernels", extra=(f"-DNCCL_RELEASE={version}",))
        # NCCL opens NVML by name, and finds this one loaded. As a str, its own file is not hashed.
        libraries = ["-Wl,--no-as-needed", driver, nvml, str(nccl), "-ldl"]
        search = f"-Wl,-rpath,$ORIGIN:$ORIGIN/..:{nccl.parent},--disable-new-dtags"
        name = "libstandin-wheel.so"
        return make(target / name, [*objects, *libraries, search, *link_flags(name)])


def variables(*, peer_access: bool, sockets: bool) -> dict[str, str]:
    """Keeps NCCL to what is emulated, and to this machine."""
    if sockets:
        transport = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
    elif peer_access:  # whether NCCL would use it across the PCIe root depends on the processor
        transport = {"NCCL_P2P_LEVEL": "SYS"}
    else:
        transport = {"NCCL_IGNORE_DISABLED_P2P": "1"}
    plugins = ["NET", "TUNER", "PROFILER", "GIN", "ENV", "RMA"]
    return {
        "STANDIN_PEER_ACCESS": str(int(peer_access or sockets)),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",  # it listens on a fixed port
        "NCCL_PAT_ENABLE": "0",
        "NCCL_WIN_ENABLE": "0",
        **{f"NCCL_{kind}_PLUGIN": "none" for kind in plugins},
        **transport,
    }
