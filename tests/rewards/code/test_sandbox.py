import ast
import os
import signal
import socket
import threading
import time

import psutil
import pytest

from rlvr.config.rewards import CodeConfig
from rlvr.errors import RewardError, UserError
from rlvr.rewards.code import sandbox as module
from rlvr.rewards.code.sandbox import Sandbox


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
    """Its failure, and the value that it prints."""
    source = f"import os, sys, time\ndef f(*args):\n    {body}\nprint(repr(f(*{args!r})))"
    failure, printed = sandbox.run(source, "", "test")
    return failure, ast.literal_eval(printed or "None")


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
        ("return f()", "error"),
        ("return input()", "error"),
        ("sys.exit(1)", "exited"),
        ("os._exit(137)", "exited"),
        ("os.abort()", "exited"),
        ("return (", "syntax_error"),
    ],
)
def test_program_that_misbehaves_fails_cleanly(sandbox, body, failure):
    assert run(sandbox, body) == (failure, None)


@pytest.mark.parametrize(
    "body",
    [
        "pid = os.fork(); return pid or os._exit(0)",
        "import subprocess; return subprocess.run([sys.executable, '-V']).returncode",
        "import _thread; _thread.start_new_thread(int, ())",
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "open('/planted', 'w')",
        "os.memfd_create('uncounted')",
    ],
)
def test_program_cannot_start_a_process_or_get_round_a_limit_even_under_root(sandbox, body):
    assert run(sandbox, body) == ("error", None)


def test_files_and_environment_are_out_of_sight(sandbox, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text("42")
    monkeypatch.setenv("SECRET", "42")
    read = "return open(args[0]).read()"
    assert run(Sandbox(CodeConfig(2, 256, "unsafe_none")), read, str(secret)) == (None, "42")
    assert run(sandbox, read, str(secret)) == run(sandbox, read, __file__) == ("error", None)
    assert run(sandbox, "return os.environ.get('SECRET')") == (None, None)


def test_server_on_the_loopback_is_out_of_reach(sandbox):
    connect = "import socket; socket.socket().connect(('127.0.0.1', args[0]))"
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        assert run(sandbox, connect, server.getsockname()[1]) == ("error", None)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert run(Sandbox(CodeConfig(2, 256, "unsafe_none")), connect, server.getsockname()[1]) == (None, None)
        server.accept()[0].close()


def test_standard_library_works_and_chance_repeats():
    sandbox = Sandbox(CodeConfig(5, 256, "bubblewrap"))
    modules = "bisect, collections, dataclasses, datetime, decimal, fractions, hashlib, heapq, random, re, statistics"
    body = f"import {modules}; return 'é', random.random(), list(set('abcdefgh')), str(datetime.date.min)"
    first = run(sandbox, body)
    assert first[0] is None and first == run(sandbox, body)


@pytest.mark.parametrize(
    "body",
    [
        "return len(str(10**5000)) - 5000",
        "sys.setrecursionlimit(10**6); import functools; g = functools.cache(lambda n: n < 1 or g(n - 1)); "
        "return g(60_000)",
    ],
)
def test_a_contest_program_has_long_integers_and_a_deep_stack(body):
    assert run(Sandbox(CodeConfig()), body) == (None, 1)


def test_program_that_is_killed_from_outside_is_run_again(started):
    sandbox = Sandbox(CodeConfig(60, 256, "bubblewrap"))

    def kill_the_first():
        while not (len(started) > 1 and (children := psutil.Process(started[1].pid).children())):
            time.sleep(0.01)
        while children[0].status() != psutil.STATUS_SLEEPING or "python" not in children[0].name():
            time.sleep(0.01)
        os.kill(children[0].pid, signal.SIGKILL)

    threading.Thread(target=kill_the_first, daemon=True).start()
    assert run(sandbox, "time.sleep(1.5); return 1") == (None, 1) and len(started) == 3


def test_runner_that_does_not_start_is_an_error_and_not_a_zero(sandbox, monkeypatch):
    monkeypatch.setattr(module, "interpreter", lambda: "/missing/python")
    with pytest.raises(RewardError, match=r"failed 3 times on test: it did not start .*missing"):
        run(sandbox, "return 1")


def test_without_bubblewrap_it_refuses_unless_told_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"no bwrap .* code\.sandbox=unsafe_none"):
        Sandbox(CodeConfig(1, 256, "bubblewrap"))
    assert run(Sandbox(CodeConfig(0.3, 256, "unsafe_none")), "while True: pass") == ("timeout", None)
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    with pytest.raises(UserError, match="No permissions to create a namespace"):
        Sandbox(CodeConfig(1, 256, "bubblewrap"))
