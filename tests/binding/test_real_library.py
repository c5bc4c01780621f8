"""The calls that need no GPU, on NVIDIA's own library. Each test has its own process."""

import pytest
from binding.support import in_wheels, python


@pytest.fixture
def run():
    wheel = in_wheels("nccl/lib/libnccl.so.2")
    start = f"""
        def failure(function, *arguments):
            try:
                function(*arguments)
            except pynccl.NcclError as error:
                return error
            raise AssertionError("the call did not fail")

        lib = nccl.load()
        assert lib.path == {str(wheel)!r}, lib.path
    """
    return lambda code, **variables: python(start + code, folders=[wheel.parents[3]], **variables)


def test_the_wheel_loads_cheaply_and_exports_what_its_version_promises(run):
    version = run("""
        from pynccl.nccl._prototypes import ARGUMENTS
        from pynccl.nccl._versions import since
        assert not {"numpy", "cuda.pathfinder", "cuda.bindings"} & set(sys.modules)
        assert not hasattr(ctypes.CDLL(None), "ncclAllReduce"), "the symbols became global"
        for name in ARGUMENTS:
            assert lib.has(name) == hasattr(lib, name) == (since(name) <= lib.version), name
        print(lib.version)
    """)
    assert f"NCCL_VERSION_CODE {version}\n" in in_wheels("nccl/include/nccl.h").read_text()


def test_unique_ids_differ_and_keep_their_zero_bytes(run):
    printed = run("""
        for _ in range(2):
            uid = nccl.ncclUniqueId()
            assert lib.ncclGetUniqueId(ctypes.byref(uid)) == nccl.ncclSuccess
            print(bytes(nccl.ncclUniqueId.from_buffer_copy(bytes(uid))).hex())
    """)
    first, second = map(bytes.fromhex, printed.split())
    assert first != second
    assert len(first) == 128
    assert bytes([127, 0, 0, 1]) in first  # the listener's address


def test_a_null_communicator_raises_with_nccls_own_words(run):
    printed = run("""
        assert lib.ncclGetErrorString(nccl.ncclSuccess) == b"no error"
        error = failure(lib.ncclCommCount, None, ctypes.c_int())
        print(error.code, error)
    """)
    assert printed.startswith("4 ncclCommCount failed: invalid argument")
    assert "comm argument is NULL" in printed
    assert printed.count("NCCL_DEBUG=WARN") == 1


def test_groups_nest_and_report_a_failed_call_or_a_stray_end(run):
    printed = run("""
        print(lib.ncclGroupStart(), lib.ncclGroupStart(), lib.ncclGroupEnd(), lib.ncclGroupEnd())
        print(failure(lib.ncclGroupEnd).code)
        lib.ncclGroupStart()
        print(failure(lib.ncclAllReduce, 0, 0, 1, nccl.ncclFloat32, nccl.ncclSum, None, None).code)
        print(failure(lib.ncclGroupEnd).code)
    """)
    assert printed.splitlines() == ["0 0 0 0", "5", "4", "4"]


def test_parameters_come_back_through_pointers(run):
    printed = run(
        """
        if not lib.has("ncclParamGetParameter"):
            sys.exit()
        table, length = ctypes.POINTER(ctypes.c_char_p)(), ctypes.c_int()
        lib.ncclParamGetAllParameterKeys(table, length)
        assert b"NCCL_DEBUG" in table[: length.value]
        value = ctypes.c_char_p()
        lib.ncclParamGetParameter(b"NCCL_DEBUG", value, length)
        print(value.value.decode())
        """,
        NCCL_DEBUG="WARN",
    )
    if not printed:
        pytest.skip("this NCCL has no parameter calls")
    assert printed.splitlines()[-1] == "WARN"


def test_init_without_a_driver_is_a_cuda_error(run):
    printed = run("""
        try:
            ctypes.CDLL("libcuda.so.1")
        except OSError:
            uid = nccl.ncclUniqueId()
            lib.ncclGetUniqueId(uid)
            error = failure(lib.ncclCommInitRankConfig, nccl.ncclComm_t(), 1, uid, 0, lib.config())
            print(error.code, error)
    """)
    if not printed:
        pytest.skip("this machine has a CUDA driver")
    assert printed.startswith("1 ncclCommInitRankConfig failed: unhandled cuda error")
