import os
import random
import signal
import socket
import threading
import time
from collections import Counter

import psutil
import pytest

from rlvr.config.rewards import CodeConfig
from rlvr.errors import RewardError, UserError
from rlvr.rewards.code import sandbox as module
from rlvr.rewards.code.sandbox import Outcome, Sandbox


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(CodeConfig(0.5, 256, "bubblewrap"))


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """Every sandbox that a test starts. None may leave a process, not even a zombie."""
    processes, family, watch = [], set(), module.watch

    def watching(process, *rest):
        processes.append(process)
        result = watch(process, *rest)
        if process.poll() is None:
            family.update(psutil.Process(process.pid).children(recursive=True))
        return result

    monkeypatch.setattr(module, "watch", watching)
    yield processes
    assert all(each.returncode is not None for each in processes)
    assert not [each for each in family if each.is_running()]


def run(sandbox, body, *args):
    return sandbox.call(f"import os, sys, time\ndef f(*args):\n    {body}", [("f", args, {})], "test")[0]


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("while True: pass", "timeout"),
        ("time.sleep(10**6)", "timeout"),
        ("import _thread; lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()", "timeout"),
        ("os.closerange(0, 64); time.sleep(10**6)", "timeout"),
        ("return 9 ** 9 ** 9", "timeout"),
        ("return len(bytearray(10**9))", "memory"),
        ("while True: print('x' * 10**4)", "output_limit"),
        ("while True: sys.stderr.write('x' * 10**4)", "output_limit"),
        ("return 'x' * 10**7", "output_limit"),
        ("return {n * (2**61 - 1) for n in range(257)}", "output_limit"),
        ("return eval('[' * 101 + ']' * 101)", "output_limit"),
        ("return f()", "error"),
        ("return input()", "error"),
        ("sys.exit(0)", "exited"),
        ("os._exit(137)", "exited"),
        ("os.abort()", "exited"),
        ("return (", "syntax_error"),
        ("return (x for x in [1])", "not_plain_data"),
    ],
)
def test_program_that_misbehaves_fails_cleanly(sandbox, body, failure):
    assert run(sandbox, body) == Outcome(failure)


@pytest.mark.parametrize(
    "body",
    [
        "pid = os.fork(); return pid or os._exit(0)",
        "import subprocess; return subprocess.run([sys.executable, '-V']).returncode",
        "import threading; threading.Thread(target=int).start()",
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "open('/planted', 'w')",
        "os.memfd_create('uncounted')",
    ],
)
def test_program_cannot_start_a_process_or_get_round_a_limit_even_under_root(sandbox, body):
    assert run(sandbox, body) == Outcome("error")


def test_files_and_environment_are_out_of_sight(sandbox, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("42")
    monkeypatch.setenv("SECRET", "42")
    read = "return open(args[0]).read()"
    assert run(Sandbox(CodeConfig(2, 256, "unsafe_none")), read, str(secret)) == Outcome(None, "42")
    assert run(sandbox, read, str(secret)) == run(sandbox, read, __file__) == Outcome("error")
    assert run(sandbox, "return os.environ.get('SECRET')") == Outcome(None, None)


def test_server_on_the_loopback_is_out_of_reach(sandbox):
    connect = "import socket; socket.socket().connect(('127.0.0.1', args[0]))"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert run(sandbox, connect, server.getsockname()[1]) == Outcome("error")
        with pytest.raises(BlockingIOError):
            server.accept()
        assert run(Sandbox(CodeConfig(2, 256, "unsafe_none")), connect, server.getsockname()[1]) == Outcome(None)
        server.accept()[0].close()


def test_standard_library_works_and_chance_repeats():
    sandbox = Sandbox(CodeConfig(5, 256, "bubblewrap"))
    modules = "bisect, collections, dataclasses, datetime, decimal, fractions, hashlib, heapq, random, re, statistics"
    body = f"import {modules}; print('é'); return random.random(), list(set('abcdefgh')), str(datetime.date.min)"
    first = run(sandbox, body)
    assert first.failure is None and first == run(sandbox, body)


def test_any_plain_value_comes_back_as_it_went_in(sandbox):
    draw = random.Random(0)
    atoms = [None, True, 0, -(10**50), 0.1, float("inf"), -0.0, 2j, "", "é\n\ud800", b"\xff", (), frozenset([1])]

    def value(depth):
        if not depth or draw.random() < 0.2:
            return draw.choice(atoms)
        items = [value(depth - 1) for _ in range(draw.randrange(4))]
        return draw.choice([items, tuple(items), {draw.choice(atoms)}, {draw.choice(atoms): each for each in items}])

    values = [value(4) for _ in range(200)]
    outcomes = sandbox.call("def f(x): return x", [("f", [each], {}) for each in values], "test")
    assert [repr(each.value) for each in outcomes] == list(map(repr, values))
    assert run(sandbox, "import collections; return collections.Counter('aab')").value == Counter("aab")
    assert run(sandbox, "return 10**5000").value == 10**5000


def test_calls_before_a_timeout_count_and_an_error_costs_one(sandbox):
    source = "def f(n):\n    while n < 0: pass\n    return 6 // n"
    outcomes = sandbox.call(source, [("f", [n], {}) for n in (2, 0, 3, -1, 1)], "test")
    assert outcomes == [Outcome(None, 3), Outcome("error"), Outcome(None, 2), *[Outcome("timeout")] * 2]


def test_program_that_is_killed_from_outside_is_run_again(started):
    sandbox = Sandbox(CodeConfig(60, 256, "bubblewrap"))

    def kill_the_first():
        while not (len(started) > 1 and (children := psutil.Process(started[1].pid).children())):
            time.sleep(0.01)
        while children[0].status() != psutil.STATUS_SLEEPING or "python" not in children[0].name():
            time.sleep(0.01)
        os.kill(children[0].pid, signal.SIGKILL)

    threading.Thread(target=kill_the_first, daemon=True).start()
    assert run(sandbox, "time.sleep(1.5); return 1") == Outcome(None, 1) and len(started) == 3


def test_runner_that_does_not_start_is_an_error_and_not_a_zero(sandbox, monkeypatch):
    monkeypatch.setattr(module, "interpreter", lambda: "/missing/python")
    with pytest.raises(RewardError, match=r"failed 3 times on test: it did not start .*missing"):
        run(sandbox, "return 1")


def test_without_bubblewrap_it_refuses_unless_told_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"no bwrap .* code\.sandbox=unsafe_none"):
        Sandbox(CodeConfig(1, 256, "bubblewrap"))
    assert run(Sandbox(CodeConfig(0.3, 256, "unsafe_none")), "while True: pass") == Outcome("timeout")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match="No permissions to create a namespace"):
        Sandbox(CodeConfig(1, 256, "bubblewrap"))
