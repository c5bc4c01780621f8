"""`pynccl run`. Scripts that need no communicator read PYNCCL_RANK, and so start quickly."""

import contextlib
import os
import pty
import signal
import subprocess
import sys

import pytest
from launch import support
from launch.support import PYNCCL, REPORT, all_gone, column, finish, reports, started, wait_until

pytestmark = pytest.mark.thorough

RUN = [*PYNCCL, "run"]
HEAD = "import os, signal, subprocess, sys, time; rank = int(os.environ['PYNCCL_RANK'])\n"


@pytest.fixture
def plain(script):
    return lambda *lines: script(HEAD + "\n".join(lines))


def run(*arguments, **options):
    return support.run([*RUN, *arguments], **options)


def test_two_jobs_at_once_do_not_mix():
    with started([*RUN, "-n", 2, REPORT]) as first, started([*RUN, "-n", 3, REPORT]) as second:
        assert column(reports(finish(first)), "backend") == ["host"] * 2
        assert column(reports(finish(second)), "local_rank") == [0, 1, 2]


@pytest.mark.parametrize("how", [["script.py"], ["-m", "script"], ["--", "script.py"]])
def test_arguments_are_passed_on_untouched(plain, how):
    arguments = ["-n", "7", "--prefix", "--", "-m", "two words", "$HOME", "", "-h"]
    result = run("-n", 1, *how, *arguments, cwd=plain("print(sys.argv[1:])").parent)
    assert result.stdout == f"{arguments}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["script.py"], "required: -n"),
        (["-n", "0", "script.py"], "'0' is not a number of ranks"),
        (["-n", "2"], "name a script"),
        (["-n", "2", "python", "script.py"], "no script 'python'; leave out `python`"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    result = run(*arguments)
    assert result.returncode == 2
    assert message in result.stderr


@pytest.mark.parametrize("prefix", [False, True])
def test_lines_stay_whole(plain, prefix):
    path = plain(
        "for line in range(10):",
        "    for piece in range(10):",
        "        os.write(1 + line % 2, b'%d' % rank * 9000); time.sleep(0.0005)",
        "    os.write(1 + line % 2, b'\\n')",
        "print('end', end='')",
    )
    result = run("-n", 3, *["--prefix"] * prefix, path, stderr=subprocess.STDOUT)
    expected = [
        f"[{rank}] " * prefix + text
        for rank in range(3)
        for text in [str(rank) * 90000] * 10 + ["end"]
    ]
    assert sorted(result.stdout.splitlines()) == sorted(expected)


def test_only_rank_0_gets_stdin_and_stderr_stays_apart(plain):
    path = plain("print(rank, repr(sys.stdin.read()))", "print('aside', file=sys.stderr)")
    with started([*RUN, "-n", 2, path], stdin=subprocess.PIPE) as process:
        result = finish(process, "hello")
    assert sorted(result.stdout.splitlines()) == ["0 'hello'", "1 ''"]
    assert result.stderr == "aside\n" * 2


def test_a_prompt_shows_on_a_terminal_before_its_line_ends(plain):
    path = plain("if rank == 0: print('hello', input('name? '))")
    ours, theirs = pty.openpty()
    with started([*RUN, "-n", 2, path], stdin=theirs, stdout=theirs) as process:
        os.close(theirs)
        assert os.read(ours, 100) == b"name? "
        os.write(ours, b"you\n")
        assert process.wait(20) == 0
        assert b"hello you" in os.read(ours, 100)
    os.close(ours)


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        ("sys.exit(7)", 7, "rank 1 exited with code 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 was killed by signal SIGKILL"),
    ],
)
def test_one_failure_stops_the_job(plain, failure, code, message):
    result = run("-n", 3, plain(f"if rank == 1: {failure}", "time.sleep(100)"))
    assert result.returncode == code
    assert result.stderr == f"pynccl run: {message}; stopped ranks 0, 2\n"


@pytest.mark.slow
def test_a_rank_that_ignores_sigterm_is_killed(plain):
    path = plain("signal.signal(signal.SIGTERM, signal.SIG_IGN)", "time.sleep(100 * rank or 0.5)",
                 "sys.exit(3)")  # fmt: skip
    assert run("-n", 2, path).returncode == 3


@pytest.mark.slow
def test_keep_going_lets_the_others_finish(plain):
    path = plain("if rank == 0: sys.exit(5)", "time.sleep(0.9)", "print('finished')")
    result = run("-n", 2, "--keep-going", path)
    assert (result.returncode, result.stdout) == (5, "finished\n")


def test_the_first_cause_is_named_even_if_it_exits_last(script):
    path = script("""
        import sys, time, pynccl

        comm = pynccl.init()
        if comm.rank == 1:
            comm.abort()
            time.sleep(1.2)
            sys.exit(9)
        comm.barrier()
    """)
    result = run("-n", 2, path)
    assert result.returncode == 9
    assert result.stderr.endswith("pynccl run: rank 1 exited with code 9\n")


def test_a_rank_that_exits_before_init_does_not_keep_the_others_waiting(plain):
    result = run("-n", 2, plain("if rank == 0: import pynccl; pynccl.init()"))
    assert result.returncode == 1
    assert "PeerLostError: init: rank 1 exited without joining" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_signals_reach_every_rank(plain, number):
    path = plain(
        f"signal.pthread_sigmask(signal.SIG_BLOCK, [{number}])",
        "print('ready')",
        f"print(int(signal.sigwait([{number}])))",
    )
    with started([*RUN, "-n", 2, path]) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        os.killpg(process.pid, number)  # as a terminal does
        result = finish(process)
    assert (result.returncode, result.stdout) == (0, f"{number}\n" * 2)


@contextlib.contextmanager
def sleeping_family(plain):
    """A job whose ranks each have a child, and the process ids of all four."""
    path = plain("print(os.getpid(), subprocess.Popen(['sleep', '100']).pid)", "time.sleep(100)")
    with started([*RUN, "-n", 2, path]) as process:
        yield process, [int(pid) for _ in range(2) for pid in process.stdout.readline().split()]


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_outlives_the_launcher(plain, number, code):
    with sleeping_family(plain) as (process, pids):
        process.send_signal(number)
        assert process.wait(10) == code
        wait_until(lambda: all_gone(pids))


def test_ctrl_z_suspends_the_whole_job(plain):
    with sleeping_family(plain) as (process, pids):
        process.send_signal(signal.SIGTSTP)
        wait_until(lambda: {support.state_of(pid) for pid in [process.pid, *pids]} == {"T"})
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: "T" not in {support.state_of(pid) for pid in pids})


def test_a_closed_pipe_ends_the_job_quietly(plain):
    with started([*RUN, "-n", 2, plain("while True: print(os.getpid())")]) as process:
        pid = int(process.stdout.readline())
        process.stdout.close()
        assert process.wait(10) == 128 + signal.SIGPIPE
        assert process.stderr.read() == ""
    assert all_gone([pid])


def test_the_launcher_does_not_import_numpy(plain):
    result = support.run([sys.executable, "-X", "importtime", *RUN[1:], "-n", 1, plain()])
    assert "pynccl._launch.processes" in result.stderr
    assert "numpy" not in result.stderr


@pytest.mark.slow
def test_conjugate_gradient_agrees_with_a_serial_run():
    result = run("-n", 3, support.ROOT / "examples/conjugate_gradient.py", "--points", 20)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-8
