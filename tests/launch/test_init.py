"""init, init_all and unique_id within one process."""

import functools
import math
import pickle

import numpy as np
import pytest
from launch.support import in_threads

import pynccl
from pynccl._launch.settings import read_settings
from pynccl._streams.task import default_timeout


def test_alone_it_is_a_job_of_one_on_the_host():
    with pynccl.init() as comm:
        assert (comm.rank, comm.size, comm.local_rank, comm.backend) == (0, 1, 0, "host")
        assert comm.all_reduce(3) == 3


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"backend": "gloo"}, ValueError, "backend='gloo' is not a backend"),
        ({"backend": 1}, TypeError, "backend=1 is not a backend"),
        ({"backend": "nccl", "device": "cpu"}, ValueError, "works on a GPU"),
        ({"device": "tpu"}, ValueError, "tpu"),
        ({"timeout": "5"}, TypeError, "timeout must be a number"),
        ({"timeout": True}, TypeError, "timeout must be a number"),
        ({"timeout": 0}, ValueError, "timeout=0 must be a positive"),
        ({"timeout": float("nan")}, ValueError, "timeout=nan"),
        ({"timeout": -math.inf}, ValueError, "positive"),
        ({"name": 1}, TypeError, "name must be a string"),
        ({"name": ""}, ValueError, "1 to 200 printable characters"),
        ({"name": "a\x1b[2J"}, ValueError, r"not 'a\\x1b"),
        ({"check": "no"}, TypeError, "check must be True or False"),
        ({"deterministic": 1}, TypeError, "deterministic must be True or False"),
        ({"high_priority": "high"}, TypeError, "high_priority must be True or False"),
        ({"config": [("blocking", 0)]}, TypeError, "config must map"),
        ({"config": {"blokking": 0}}, ValueError, "blokking"),
        ({"rank": 0}, TypeError, "both rank= and size="),
        ({"rank": 0.0, "size": 1}, TypeError, "rank must be an integer"),
        ({"rank": -1, "size": 2}, ValueError, "rank must be from 0"),
        ({"rank": 2, "size": 2}, ValueError, "rank must be from 0 to 1, not 2"),
        ({"rank": 0, "size": 0}, ValueError, "size must be from 1"),
        ({"rank": 0, "size": 10**9}, ValueError, "size must be from 1 to 524288, not 1000000000"),
        ({"rank": 0, "size": 10**5000}, ValueError, "not a number of 16610 bits"),
        (
            {"rank": 0, "size": 5000, "unique_id": pynccl.unique_id("host")},
            ValueError,
            "the host backend's size must be from 1 to 4096",
        ),
        ({"rank": 0, "size": 2}, ValueError, "pass unique_id="),
        ({"unique_id": "abc"}, TypeError, "not str"),
        ({"unique_id": 128}, TypeError, "not int"),
        ({"unique_id": b"abc"}, ValueError, "128 bytes, not 3"),
        ({"rendezvous": "file:///x"}, TypeError, "must each pass rank= and size="),
        ({"rendezvous": "node:1"}, ValueError, "rendezvous='node:1' must be tcp://HOST:PORT"),
        ({"rendezvous": ("node", 1)}, TypeError, "rendezvous must be a string"),
        ({"job": "sync", "rank": 0, "size": 2}, TypeError, "pass rendezvous= as well"),
        ({"job": 7, "rendezvous": "file:///x"}, TypeError, "job must be a string"),
        ({"job": "sync", "unique_id": bytes(128)}, ValueError, "only one way to meet"),
        ({"handshake": "no"}, TypeError, "handshake must be True or False"),
        ({"handshake": False}, ValueError, "needs the unique_id="),
        ({"handshake": False, "unique_id": pynccl.unique_id("host")}, ValueError, "through NCCL"),
        ({"handshake": False, "unique_id": bytes(128)}, TypeError, "needs rank= and size="),
        ({"handshake": False, "unique_id": bytes(128), "check": True}, ValueError, "only pynccl"),
        ({"mpi_comm": "world"}, TypeError, "must be an mpi4py communicator"),
    ],
)
def test_a_bad_option_is_named(options, kind, message):
    with pytest.raises(kind, match=message):
        pynccl.init(**options)


@pytest.mark.parametrize("name", ["BACKEND", "TIMEOUT", "CHECK", "DETERMINISTIC", "SHARE_GPU"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(f"PYNCCL_{name}", "maybe")
    with pytest.raises(ValueError, match=f"PYNCCL_{name}='maybe'"):
        pynccl.init()


def test_variables_fill_only_the_options_left_unset(monkeypatch):
    for name, text in {
        "BACKEND": "mpi",
        "TIMEOUT": "2.5",
        "CHECK": "1",
        "DETERMINISTIC": "On",
    }.items():
        monkeypatch.setenv(f"PYNCCL_{name}", text)

    def read(**given):
        settings = read_settings("init", given)
        options = settings.options
        return settings.backend, options.timeout, options.check, options.deterministic

    assert read() == ("mpi", 2.5, True, True)
    explicit = read(backend="host", timeout=600.0, check=False, deterministic=np.False_)
    assert explicit == ("host", 600.0, False, False)


def test_asking_for_nccl_without_a_gpu_does_not_fall_back():
    with pytest.raises(pynccl.Error, match="needs a GPU, and none is visible"):
        pynccl.init(backend="nccl")


def test_a_unique_id_survives_bytes_and_pickle():
    uid = pynccl.unique_id()
    assert len(bytes(uid)) == 128
    copies = {pynccl.UniqueId(bytes(uid)), pickle.loads(pickle.dumps(uid))}
    assert copies == {uid, pynccl.UniqueId(np.frombuffer(bytes(uid), np.uint8))} == {uid}
    assert uid != pynccl.unique_id()


def test_ranks_with_a_unique_id_need_nothing_else():
    uid = pynccl.unique_id("host")

    def be_rank(rank):
        with pynccl.init(
            rank=np.int64(rank), size=3, unique_id=uid if rank else bytes(uid)
        ) as comm:
            return comm.local_rank, comm.all_gather(rank).tolist()

    results = in_threads(*(functools.partial(be_rank, rank) for rank in range(3)))
    assert results == [(rank, [0, 1, 2]) for rank in range(3)]


def test_a_unique_id_belongs_to_its_backend():
    with pytest.raises(ValueError, match="made for the host backend"):
        pynccl.init(backend="nccl", rank=0, size=1, unique_id=pynccl.unique_id("host"))
    with pytest.raises(ValueError, match="uses no id"):
        pynccl.unique_id("mpi")


def test_init_all_is_driven_inside_a_group():
    comms = pynccl.init_all(["cpu"] * 3, timeout=20)
    outs = [np.zeros(2) for _ in comms]
    with pynccl.group():
        for comm, out in zip(comms, outs, strict=True):
            comm.all_reduce(np.full(2, comm.rank + 1.0), out=out)
    for comm in comms:
        comm.close()
    np.testing.assert_array_equal(outs, np.full((3, 2), 6.0))


@pytest.mark.parametrize(
    ("devices", "options", "kind", "message"),
    [
        ([], {}, ValueError, "at least one device"),
        ("cpu", {}, TypeError, "must be a list"),
        (2, {}, TypeError, "must be a list"),
        (["cpu"], {"rank": 0}, TypeError, "no option 'rank'"),
        (["cpu"], {"device": "cpu"}, TypeError, "no option 'device'"),
        (["cpu"], {"backend": "mpi"}, ValueError, "an MPI launcher"),
    ],
)
def test_init_all_names_a_bad_argument(devices, options, kind, message):
    with pytest.raises(kind, match=message):
        pynccl.init_all(devices, **options)


@pytest.mark.parametrize(
    ("text", "seconds"), [("2.5", 2.5), ("", 600), ("soon", 600), ("0", 600), ("-1", 600)]
)
def test_a_wait_without_a_communicator_takes_only_a_timeout_that_init_would(
    text, seconds, monkeypatch
):
    monkeypatch.setenv("PYNCCL_TIMEOUT", text)
    assert default_timeout() == seconds
