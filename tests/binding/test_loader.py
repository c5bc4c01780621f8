"""Which library is found, and what is said when none will do."""

import importlib.util

import pytest
from binding.support import cc, fake, python

import pynccl
from pynccl import nccl

ORDER = ["path", "variable", "loaded", "wheel", "system"]
REPORT = """
try:
    print(nccl.load().path)
except pynccl.Error as error:
    print("error:", error)
"""


@pytest.mark.parametrize("first", ORDER)
def test_the_first_place_that_has_a_library_wins(tmp_path, first):
    folders = {place: tmp_path / place for place in ORDER[ORDER.index(first) :]}
    if "wheel" in folders:
        folders["wheel"] /= "nvidia/nccl/lib"
    # The later the place, the newer the version: it must not count.
    files = {place: str(fake(22000 + ORDER.index(place), f)) for place, f in folders.items()}
    printed = python(
        f"""
        files = {files!r}
        if "loaded" in files:
            ctypes.CDLL(files["loaded"])
        lib = nccl.load(files.get("path"))
        print(lib.path, lib.version, hasattr(ctypes.CDLL(None), "ncclGetVersion"))
        """,
        packages=False,
        folders=[tmp_path / "wheel"],
        PYNCCL_NCCL_LIBRARY=files.get("variable", ""),
        LD_LIBRARY_PATH=tmp_path / "system",
    )
    assert printed == f"{files[first]} {22000 + ORDER.index(first)} False"


def test_an_old_system_library_does_not_hide_the_wheel(tmp_path):
    wheel = fake(22703, tmp_path / "nvidia/nccl/lib")
    system = fake(2708, tmp_path / "system").parent
    assert python(REPORT, folders=[tmp_path], LD_LIBRARY_PATH=system) == str(wheel)


@pytest.fixture
def no_system_library():
    printed = python(REPORT, packages=False)
    if not printed.startswith("error: NCCL was not found"):
        pytest.skip(f"this machine has a system NCCL: {printed}")
    return printed


def test_no_library_and_no_pathfinder_gives_the_remedy(no_system_library):
    assert "pip install -U nvidia-nccl-cu12" in no_system_library
    assert "PYNCCL_NCCL_LIBRARY" in no_system_library


def test_pathfinder_is_the_last_resort(tmp_path, no_system_library):
    pytest.importorskip("cuda.pathfinder")
    (tmp_path / "cuda").mkdir()
    (folder,) = importlib.util.find_spec("cuda.pathfinder").submodule_search_locations
    (tmp_path / "cuda/pathfinder").symlink_to(folder)
    path = fake(22703, tmp_path / "conda/lib")
    code = "import site; site.PREFIXES[:] = []; site.ENABLE_USER_SITE = False" + REPORT
    found = python(code, packages=False, folders=[tmp_path], CONDA_PREFIX=tmp_path / "conda")
    assert found == str(path)
    assert python(code, packages=False, folders=[tmp_path]) == no_system_library


def test_a_wrong_variable_is_an_error_and_not_a_reason_to_search(tmp_path, monkeypatch):
    monkeypatch.setenv("PYNCCL_NCCL_LIBRARY", str(tmp_path / "gone.so"))
    with pytest.raises(pynccl.Error, match=r"gone\.so' \(PYNCCL_NCCL_LIBRARY\)"):
        nccl.load()


@pytest.mark.parametrize(("version", "text"), [(2708, "2.7.8"), (21701, "2.17.1")])
def test_an_old_library_is_refused(tmp_path, version, text):
    with pytest.raises(pynccl.Error, match=f"is NCCL {text}, and pynccl needs 2.18 or later"):
        nccl.load(fake(version, tmp_path, "libfake.so"))


def test_other_files_are_refused(tmp_path):
    cc("-shared", "-fPIC", "-o", tmp_path / "other.so", source="int other;")
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(pynccl.Error, match="is not NCCL"):
        nccl.load(tmp_path / "other.so")
    for path in (tmp_path / "text.so", tmp_path):
        with pytest.raises(pynccl.Error, match="cannot load NCCL"):
            nccl.load(path)
    with pytest.raises(ValueError, match="path is empty"):
        nccl.load("")


def test_every_spelling_of_a_path_gives_the_same_library(tmp_path, monkeypatch):
    path = fake(21801, tmp_path, "libfake.so")
    (tmp_path / "link").symlink_to(path)
    monkeypatch.chdir(tmp_path)
    lib = nccl.load("libfake.so")
    assert (lib.path, lib.version) == (str(path), 21801)
    assert lib is nccl.load(path) is nccl.load("link")
    assert lib is not nccl.load(fake(21801, tmp_path / "copy", "libfake.so"))
