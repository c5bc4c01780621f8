"""Arguments, results, version gates and configs, seen from the C side of a tiny library."""

import ctypes
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from binding.support import fake

import pynccl
from pynccl import nccl

NO_WORK = (None, None, 0, 0, 0, None, None)


@pytest.fixture
def load(tmp_path):
    # Not NCCL's soname: a later search in this process would take the fake for the real thing.
    return lambda version: nccl.load(fake(version, tmp_path / str(version), "libfake.so"))


@pytest.fixture
def lib(load):
    return load(nccl.NCCL_VERSION_CODE)


def variable(lib, name, kind=ctypes.c_int):
    return kind.in_dll(lib.cdll, name)


def test_plain_ints_arrive_with_all_their_bits(lib):
    arguments = [2**47 + 1, 2**46 + 2, 2**33 + 3, 99, nccl.ncclMaxRedOp, 2**45 + 4, 2**44 + 5]
    assert lib.ncclAllReduce(*arguments) == nccl.ncclSuccess
    assert list(variable(lib, "seen", ctypes.c_uint64 * 7)) == arguments


@pytest.mark.parametrize("point", [lambda x: x, ctypes.byref, ctypes.pointer, ctypes.addressof])
def test_an_id_goes_by_value_and_a_result_by_any_kind_of_pointer(lib, point):
    data = bytes(range(128))
    comm = nccl.ncclComm_t()
    lib.ncclCommInitRank(point(comm), 5, nccl.ncclUniqueId.from_buffer_copy(data), 3)
    assert comm.value == 5 << 40 | 3
    assert bytes(variable(lib, "seen_id", nccl.ncclUniqueId).internal) == data


def test_a_pointer_may_be_none_but_not_point_to_another_type(lib):
    assert lib.ncclCommInitRank(None, 1, nccl.ncclUniqueId(), 0) == nccl.ncclSuccess
    with pytest.raises(ctypes.ArgumentError, match="argument 1"):
        lib.ncclCommInitRank(ctypes.byref(ctypes.c_int()), 1, nccl.ncclUniqueId(), 0)


def test_in_progress_is_returned(lib):
    variable(lib, "result").value = nccl.ncclInProgress
    assert lib.ncclAllReduce(*NO_WORK) == nccl.ncclInProgress


@pytest.mark.parametrize("code", [1, 2, 3, 4, 5, 6, 8, 77])
def test_any_other_result_raises(lib, code):
    variable(lib, "result").value = code
    with pytest.raises(pynccl.NcclError) as caught:
        lib.ncclAllReduce(*NO_WORK)
    assert caught.value.code == pickle.loads(pickle.dumps(caught.value)).code == code
    assert str(caught.value) == str(lib.error("ncclAllReduce", code))
    assert lib.cdll.ncclAllReduce(*NO_WORK) == code  # the bare library stays bare


def test_an_error_says_what_failed_and_how_to_learn_more(lib):
    assert str(lib.error("ncclSend", 2)) == (
        "ncclSend failed: system error (code 2). Last warning, which may be from an earlier call: "
        "disk \ufffd full. Run with NCCL_DEBUG=WARN for details."
    )


def test_a_call_releases_the_gil(lib):
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(lib.ncclGroupEnd)
        while not variable(lib, "entered").value:
            time.sleep(0.001)
        variable(lib, "released").value = 1
        assert call.result() == nccl.ncclSuccess


def test_address_is_the_c_function(lib):
    variable(lib, "result").value = 42
    assert ctypes.CFUNCTYPE(ctypes.c_int)(lib.address("ncclAlltoAll"))() == 42


@pytest.mark.parametrize(
    ("name", "before", "first", "text"),
    [("ncclAlltoAll", 22707, 22803, "2.28"), ("ncclCommRevoke", 22803, 22807, "2.28.7")],
)
def test_a_function_is_gated_by_version_even_if_exported(load, name, before, first, text):
    old, new = load(before), load(first)
    assert (old.has(name), hasattr(old, name), name in dir(old)) == (False, False, False)
    assert (new.has(name), hasattr(new, name), name in dir(new)) == (True, True, True)
    for use in (lambda: getattr(old, name), lambda: old.address(name)):
        with pytest.raises(pynccl.Error, match=f"{name} needs NCCL {text} or later, but"):
            use()


def test_a_missing_symbol_is_an_error_only_when_used(lib):
    assert not lib.has("ncclCommShrink")
    with pytest.raises(pynccl.Error, match=r"does not export ncclCommShrink.* 2\.27 "):
        lib.ncclCommShrink()


def test_a_misspelt_function_is_a_plain_attribute_error(lib):
    assert not lib.has("ncclAllreduce")
    with pytest.raises(AttributeError, match="has no function 'ncclAllreduce'"):
        lib.ncclAllreduce()


def test_config_sets_the_given_fields_and_leaves_the_rest_unset(load):
    config = load(22703).config(blocking=False, maxCTAs=np.int64(8), commName="é", minCTAs=None)
    assert (config.blocking, config.maxCTAs, config.commName) == (0, 8, "é".encode())
    assert (config.minCTAs, config.netName) == (nccl.NCCL_CONFIG_UNDEF_INT, None)
    assert (config.magic, config.version) == (nccl.NCCL_API_MAGIC, 22703)


def test_config_never_claims_a_newer_header_than_the_bindings(load):
    assert load(29900).config().version == nccl.NCCL_VERSION_CODE


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"maxCtas": 4}, ValueError, "no option 'maxCtas'; choose from blocking, .*splitShare$"),
        ({"magic": 1}, ValueError, "no option 'magic'"),
        ({"self": 1}, ValueError, "no option 'self'"),
        ({"commName": "a"}, ValueError, "commName needs NCCL 2.27 or later, but 2.18.1 is loaded"),
        ({"blocking": "0"}, TypeError, "blocking must be an integer, not '0'"),
        ({"blocking": 1.0}, TypeError, "blocking must be an integer"),
        ({"maxCTAs": 2**32 + 1}, ValueError, "must fit a 32-bit int"),
        ({"netName": 5}, TypeError, "netName must be a str or bytes"),
        ({"netName": "a\0b"}, ValueError, "cannot hold a NUL"),
    ],
)
def test_config_refuses(load, fields, kind, words):
    with pytest.raises(kind, match=words):
        load(21801).config(**fields)


@pytest.mark.parametrize(
    ("text", "code"), [("2.8.4", 2804), ("2.9.6", 20906), ("2.32.7", 23207), ("3.0.10", 30010)]
)
def test_version_codes_convert_both_ways(text, code):
    assert nccl.version_text(code) == text
    assert nccl.NCCL_VERSION(*map(int, text.split("."))) == code
