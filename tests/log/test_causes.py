"""Which warning is explained how, which were fatal, and which of those leads the report."""

import json

import pytest
from log.support import (
    cause_of,
    findings_of,
    four_ranks,
    info,
    init,
    report_of,
    run,
    text_of,
    warn,
    warn_at,
)

TRACE = info("init.cc:400 -> 2")
PLUGIN = warn_at("int start(plugin**):12", "NET/OFI Initializing plugin failed")
PEER_CLOSED = warn("socketProgress: Connection closed by remote peer elm<9>")
NO_MEMORY = warn("Cuda failure 2 'out of memory'", "elm")
COMPLETION = "NET/IB: Got completion from peer 10.0.0.2<9> with {} opcode=0"
MODIFY = "Call to ibv_modify_qp failed with {}, on dev hca:1, curr state INIT, next state RTR"


@pytest.mark.parametrize(
    ("text", "topic", "words"),
    [
        ("Cuda failure 'named symbol not found'", "no-kernel-image", "NVCC_GENCODE"),
        ("HIP failure 'invalid device function'", "no-kernel-image", "compute capability"),
        ("Cuda failure 'uncorrectable ECC error encountered'", "gpu-fault", "Xid"),
        ("Cuda failure 802 'system not yet initialized'", "fabric-manager", "fabricmanager"),
        ("Cuda failure 'an illegal memory access was encountered'", "kernel-fault", "BLOCKING"),
        (
            "Cuda failure 'operation not permitted when stream is capturing'",
            "graph-capture",
            "once",
        ),
        ("nvmlInit_v2() failed: Driver/library version mismatch", "driver-mismatch", "Reboot"),
        ("nvmlDeviceGetHandleByIndex(5) failed: Unknown Error", "nvml-failed", "nvidia-smi"),
        ("MNNVL (cliqueSize 8) is available but not working", "mnnvl-failed", "IMEX"),
        ("failed to peer with device 1(=3b000): 217 no", "p2p-failed", "NCCL_P2P_DISABLE"),
        ("Failed to CUDA host alloc 4096 bytes", "out-of-memory", "ulimit -l"),
        ("Call to socket failed: Too many open files", "open-files", "ulimit -n"),
        ("Call to shm_open failed: No space left on device", "shm-full", "--shm-size"),
        ("Thread creation failed: Resource temporarily unavailable", "threads", "ulimit -u"),
        ("Failed to malloc 99 bytes", "cpu-memory", "memory limit"),
        ("Attribute busid of node nic not found", "topology", "NCCL_TOPO_DUMP_FILE"),
        ("No transport found for rank 0[1] -> rank 1[2]", "no-transport", "NCCL_SHM_DISABLE"),
        ('Unrecognized element token "Rng" when parsing "Rng"', "bad-setting", "nccl.conf"),
        ("AllReduce : sendbuff 0x10 is not a valid pointer", "bad-buffer", "CPU memory"),
        ("Broadcast : invalid root 9 (root should be in the 0..4 range)", "bad-argument", "names"),
        ("Trying to send to self without a matching recv", "bad-group", "same group"),
        ("comm 0x5a0 has already been destroyed", "bad-communicator", "after destroy"),
        ("Error: network Fast Net not found.", "network-not-found", "NCCL_NET"),
        ("Call to bind failed: Address already in use", "bind-failed", "port"),
        ("Net : Connect to 10.0.0.2<9> failed : Connection refused", "connect-failed", "listening"),
        ("Call to recv from 10.0.0.2<9> failed : Connection timed out", "connection-lost", "idle"),
        (MODIFY.format("110 Connection timed out"), "rdma-unreachable", "NCCL_CROSS_NIC=0"),
        (MODIFY.format("22 Invalid argument"), "rdma-address", "NCCL_IB_GID_INDEX"),
        ("Call to ibv_reg_mr failed with error Bad address", "memory-lock", "nvidia-peermem"),
        (COMPLETION.format("status=IBV_WC_RETRY_EXC_ERR(12)"), "rdma-error", "NCCL_IB_TIMEOUT"),
        (COMPLETION.format("error 4,"), "rdma-error", "ACS"),
        (COMPLETION.format("status=5"), "rdma-error", "earlier error"),
        ("NET/IB : Attempted to merge incompatible devices: a", "rdma-link-types", "NCCL_IB_HCA"),
        ("Detected mixed local Net device counts across ranks", "adapter-counts", "ibstat"),
        ("NET/OFI Request 0x10 completed with error. RC: 5.", "ofi-transfer", "security group"),
        ("NET/OFI Request 0x10 (send) completed with error: err: 113,", "ofi-unreachable", "group"),
        ("NET/OFI Couldn't open CQ. RC: -12, ERROR: Cannot allocate memory", "ofi-memory", "HUGE"),
        ("NET/OFI Unable to register memory (type = 2) for device 0.", "ofi-registration", "DMA"),
    ],
)
def test_a_fatal_warning_leads_with_its_own_advice(text, topic, words):
    cause = cause_of([warn(text)])
    assert (cause["id"], cause["outcome"]) == (topic, "fatal")
    assert words in cause["advice"]


@pytest.mark.parametrize(
    ("place", "words"),
    [
        ("transport/nvls.cc:20", "NCCL_NVLS_ENABLE=0"),
        ("/src/nccl/transport/nvls.cc:20 (bindMemory)", "NCCL_NVLS_ENABLE=0"),
        ("transport/nvls.cc:", "NCCL_NVLS_ENABLE=0"),
        ("transport/p2p.cc:20", "NCCL_P2P_DISABLE=1"),
        ("include/alloc.h:20", "NCCL_CUMEM_HOST_ENABLE=0"),
        ("misc/shmutils.cc:20", "NCCL_SHM_DISABLE=1"),
        ("misc/cudawrap.cc:20", "libcuda.so"),
        ("enqueue.cc:20", "earlier kernels"),
        ("init.cc:20", "small CUDA program"),
    ],
)
def test_advice_heeds_the_source_file(place, words):
    log = [warn_at(place, "Cuda failure 1 'invalid argument'"), TRACE]
    assert words in cause_of(log)["advice"]
    assert report_of(log)["cause"]["place"] == place.split()[0]


def test_one_text_from_two_files_gets_two_findings():
    places = ("transport/nvls.cc:1", "transport/p2p.cc:1")
    log = [warn_at(place, "Cuda failure 1 'invalid argument'") for place in places]
    assert list(findings_of(log)) == ["nvls-failed", "p2p-failed"]


@pytest.mark.parametrize(
    "line",
    [
        warn_at("ras/client_support.cc:9", "Call to bind failed: Address already in use"),
        warn("socketFinalizeAccept: wrong magic 1f != 2f"),
        warn("Cuda failure 'driver shutting down'"),
        warn("Cannot initialize CollNet, using point-to-point network instead"),
        warn("User asked for a minimum of 99 channels, limiting to 64"),
        warn('Missing "iommu=pt" from kernel command line'),
        info("Failed to bind NVLink SHARP (NVLS) Multicast memory. Proceeding without NVLS."),
    ],
)
def test_a_harmless_message_is_not_fatal_even_before_a_trace(line):
    report = report_of([line, TRACE])
    assert report["cause"] is None
    assert [finding["outcome"] for finding in report["findings"]] == ["survived"]


@pytest.mark.parametrize(
    ("after", "outcome", "words"),
    [
        ([], "unknown", "If the machine"),
        ([info("Using network IB")], "survived", "NCCL went on"),
        ([TRACE, info("Using network IB")], "survived", "NCCL went on"),
        (["NCCL INFO Using network IB"], "survived", "NCCL went on"),
        ([info("Using network IB", "elm")], "unknown", "If the machine"),
        ([warn("Failed to initialize any NET plugin")], "fatal", "NCCL had no other network"),
        ([warn("Error: network Libfabric not found.")], "fatal", "NCCL had no other network"),
    ],
)
def test_what_follows_tells_whether_a_plugins_failure_was_fatal(after, outcome, words):
    report = report_of([PLUGIN, *after])
    finding = report["findings"][0]
    assert (finding["id"], finding["outcome"]) == ("plugin-failed", outcome)
    assert finding["advice"].startswith(words)
    assert report["warnings"][0]["outcome"] == outcome
    assert (report["cause"] and report["cause"]["line"]) == (1 if outcome == "fatal" else None)


@pytest.mark.parametrize(
    ("after", "outcome"),
    [
        ([], "unknown"),
        ([TRACE], "fatal"),
        ([info("HINT: try it"), TRACE], "fatal"),
        ([info("init.cc:400 -> 2", tid=9)], "unknown"),
        ([info("Channel 00/01 : 0 1"), TRACE], "unknown"),
        ([info("misc/socket.cc:47 -> 3")], "unknown"),
        ([init("COMPLETE", 0, 1)], "survived"),
        ([init("COMPLETE", 0, 1, tid=9)], "survived"),
        ([TRACE, init("COMPLETE", 0, 1, tid=9)], "fatal"),
    ],
)
def test_an_unknown_warning_is_judged_by_its_own_threads_next_lines(after, outcome):
    report = report_of([warn("Something new"), *after])
    assert report["warnings"][0]["outcome"] == outcome
    assert (report["cause"] and report["cause"]["finding"]) == (
        "unexplained" if outcome == "fatal" else None
    )


def test_a_failure_of_gin_is_fatal_only_if_a_call_then_failed():
    log = [warn("Unable to use GIN: Peermem is not supported")]
    assert cause_of(log) is None
    assert cause_of([*log, "RuntimeError: NCCL exception (a.cu:9): 5"])["id"] == "gin-failed"


def test_a_header_with_no_real_device_still_gives_the_host_and_the_place():
    cause = report_of([NO_MEMORY.replace("[0]", "[32700]")])["cause"]
    assert (cause["host"], cause["place"]) == ("elm", "init.cc:321")


def test_a_later_init_does_not_undo_a_failed_call():
    log = [warn("Cuda failure 2 'out of memory'"), TRACE, init("COMPLETE", 0, 1)]
    assert cause_of(log)["id"] == "out-of-memory"


def test_a_known_warning_explains_the_unknown_one_before_it():
    log = [warn("Call to open failed"), warn("Error while attaching to shared memory segment a")]
    assert cause_of([*log, TRACE])["id"] == "shm-failed"


def test_another_ranks_line_can_say_why_a_segment_was_not_made():
    log = [warn("Error while creating shared memory segment /dev/shm/a (size 9)")]
    log.append(warn("Error: failed to extend /dev/shm/b to 9 bytes", pid=9))
    assert list(findings_of(log)) == ["shm-full"]


def test_the_cause_leads_though_its_effects_and_harmless_warnings_came_first():
    log = [PLUGIN, *four_ranks(), PEER_CLOSED, warn("Proxy Call to rank 1 failed"), NO_MEMORY]
    log.append(warn("Duplicate GPU detected", "oak"))
    assert text_of(log).startswith(
        "First fatal error: NCCL could not allocate memory\n"
        "  Cuda failure 2 'out of memory'\n"
        "      at job.log:46, on elm\n"
        "  NCCL allocates buffers"
    )
    assert list(findings_of(log))[:3] == ["out-of-memory", "peer-closed", "duplicate-gpu"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (PEER_CLOSED, NO_MEMORY),
        (warn(COMPLETION.format("status=12")), NO_MEMORY),
        (
            f"[2031-02-03 04:05:07] {warn('Duplicate GPU detected')}",
            f"[2031-02-03 04:05:06] {NO_MEMORY}",
        ),
    ],
)
def test_the_order_of_the_files_does_not_choose_the_cause(tmp_path, first, second):
    (tmp_path / "a").write_text(first)
    (tmp_path / "b").write_text(second)
    for names in ("ab", "ba"):
        report = json.loads(run(*(tmp_path / name for name in names), "--json")[1])
        assert report["cause"]["file"] == str(tmp_path / "b")


def test_a_flood_of_warnings_does_not_hide_the_first():
    log = [warn("Something new"), TRACE, *[PEER_CLOSED] * 100]
    log += [warn("Something else", pid=pid) for pid in range(1000, 6100)]
    assert report_of(log)["cause"]["message"] == "Something new"


@pytest.mark.parametrize(
    ("text", "section", "key", "value"),
    [
        ("NET/OFI Selected Provider is efa", "network", "ofi_providers", "efa"),
        ("NET/OFI Selected provider is cxi, fabric is cxi", "network", "ofi_providers", "cxi"),
        ("NET/OFI Using transport protocol RDMA (user set)", "network", "ofi_protocols", "RDMA"),
        ("NET/OFI Initializing aws-ofi-nccl 1.9.2-aws", "versions", "ofi_plugin", "1.9.2-aws"),
        ("NET/OFI Using Libfabric version 1.22", "versions", "libfabric", "1.22"),
        ("RCCL version : 2.22.3-HEAD:0123abc", "versions", "rccl", "2.22.3"),
        ("RCCL version 2.18.6+hip6.0 HEAD:0123abc", "versions", "rccl", "2.18.6"),
    ],
)
def test_the_plugin_and_rccl_are_shown(text, section, key, value):
    assert report_of([info(text)])[section][key] == [value]
    assert value in text_of([info(text)])


def test_rccls_banner_needs_no_header():
    report = report_of(["RCCL version : 2.22.3-HEAD:0123abc", "ROCm version : 6.4.1.0-83-abc"])
    assert report["summary"].endswith(", RCCL 2.22.3")
    assert report["versions"]["rocm"] == ["6.4.1"]


def test_the_plugins_slow_choices_are_findings():
    log = [
        info("NET/OFI Selected Provider is tcp;ofi_rxm (found 1 nics)"),
        info("NET/OFI Need to force simple protocol: GDR not supported"),
        info("Channel 00/0 : 0[0] -> 1[0] [send] via NET/Libfabric/0"),
    ]
    findings = findings_of(log)
    assert list(findings) == ["slow-provider", "no-gpu-direct"]
    assert "the OFI plugin turned GPUDirect RDMA off" in findings["no-gpu-direct"]["evidence"]


@pytest.mark.parametrize(
    ("local", "remote", "words"),
    [
        ("::ffff:10.0.1.2", "::ffff:10.0.2.2", "different /24 subnets"),
        ("::ffff:10.0.1.2", "::ffff:10.0.1.3", "one subnet"),
        ("fd00:1::2", "fd00:2::2", "different /64 subnets"),
        ("fe80::1", "fe80::2", "link-local"),
        ("::ffff:10.0.1.2", "fd00:2::2", "mix IPv4 and IPv6"),
        ("::ffff:10.0.1.2", "::", "empty"),
        ("::ffff:x.x.x.x", "::ffff:x.x.x.x", "first at"),
    ],
)
def test_the_two_gids_of_a_failed_connection_are_compared(local, remote, words):
    for text in (
        COMPLETION.format("status=12") + f" localGid {local} remoteGids{remote} hca mlx5_0",
        MODIFY.format("110 Connection timed out") + f", local GID {local}, remote GID {remote}",
    ):
        assert words in cause_of([warn(text)])["evidence"][-1]


@pytest.mark.parametrize(
    ("driver", "failure", "blamed"),
    [
        (11080, "unknown error", True),
        (12020, "API call is not supported in the installed CUDA driver", True),
        (11080, None, True),
        (12020, "unknown error", False),
        (12020, None, False),
        (12100, "unknown error", False),
        (13000, "unknown error", False),
    ],
)
def test_a_driver_older_than_the_build_is_blamed_where_that_matters(driver, failure, blamed):
    log = [info(f"cudaDriverVersion {driver}"), "NCCL version 2.27.5+cuda12.9"]
    log += [warn(f"Cuda failure '{failure}'")] * bool(failure)
    titles = [each["title"] for each in findings_of(log).values()]
    assert any("but NCCL was built for CUDA 12.9" in title for title in titles) == blamed


@pytest.mark.parametrize(
    "line",
    [
        warn_at("transport/shm.cc:9", "Cuda failure 217 'peer access is not supported'"),
        warn_at("alloc.h:9", "Cuda failure 2 'out of memory'\n") + info("transport/shm.cc:9 -> 1"),
        "Last error: Cuda failure 217 'peer access is not supported between these two devices'",
        '  File "misc/cudawrap.cc", line 9, in ncclCuMemHostEnable()',
    ],
)
def test_a_failure_of_cumem_host_memory_names_its_switch_first(line):
    assert cause_of([line])["advice"].partition("NCCL_")[2].startswith("CUMEM_HOST_ENABLE=0")
