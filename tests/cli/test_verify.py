import json
import subprocess
import sys
from pathlib import Path

import pytest

from rlvr.cli import verify
from rlvr.cli.verify import verify_file
from rlvr.errors import UserError

ROW = rb'{"response": "\\boxed{4}", "reference": "4"}'
RIGHT = {"reward": 1, "reason": "correct", "extracted": "4"}


@pytest.fixture
def run(capsys):
    def run(*lines, **options):
        Path("rows.jsonl").write_bytes(b"\n".join(lines))
        status = verify_file("rows.jsonl", **options)
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_each_row_gets_a_verdict_and_a_bad_reference_gets_no_reward(run):
    status, verdicts, err = run(ROW, ROW.replace(b"{4}", b"{5}"), ROW.replace(b'"4"', b'"1/0"'))
    assert (status, verdicts[0]) == (0, RIGHT)
    assert verdicts[1:] == [
        {"reward": 0, "reason": "wrong", "extracted": "5"},
        {"reward": None, "reason": "bad_reference", "extracted": "4"},
    ]
    assert "rows.jsonl, line 3: the answer '1/0'" in err
    assert "1 of 3 rows" in err


def test_a_file_from_windows_reads_the_same(run):
    assert run(b"\xef\xbb\xbf" + ROW + b"\r", b"\r", ROW.replace(b"reference", b"Reference ")) == (0, [RIGHT] * 2, "")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-8"])
def test_a_file_reads_the_same_in_any_usual_encoding(run, encoding):
    status, verdicts, _ = run('{"response": "\\\\boxed{90°}", "reference": 90}'.encode(encoding))
    assert (status, verdicts) == (0, [{"reward": 1, "reason": "correct", "extracted": "90°"}])


def test_the_version_the_order_and_an_open_reasoning_block_can_be_given(run):
    row = rb'{"response": "\\boxed{2, 1}", "reference": "1, 2"}'
    opened = row.replace(b"{", b'{"prompt": "A: <think>", ', 1)
    calls = [(row, {}), (row, {"ordered": True}), (row, {"in_reasoning": True}), (opened, {}), (opened, {"version": 1})]
    assert [run(line, **options)[1][0]["reward"] for line, options in calls] == [1, 0, 0, 0, 1]


def test_a_json_number_keeps_every_digit(run):
    rows = [
        rb'{"response": "\\boxed{%s}", "reference": 0.10000000000000000001}' % each for each in (b".1", b".1+1e-20")
    ]
    assert [verdict["reward"] for verdict in run(*rows)[1]] == [0, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (ROW[:-1], "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"response": "4"}', 'one field called "reference"'),
        (b'{"response": null, "reference": 4}', "not text"),
        (ROW.replace(b"\\\\", b"\\"), "one backslash"),
        (ROW.replace(b'"4"', rb'"\frac82"'), "one backslash"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_and_the_rest_stay_in_step(run, line, cause):
    status, verdicts, err = run(line, ROW)
    assert (status, verdicts) == (1, [{"reward": None, "reason": "bad_row", "extracted": None}, RIGHT])
    assert "line 1" in err
    assert cause in err


@pytest.mark.parametrize(("content", "cause"), [(b"", "no rows"), (b"\x81\0\0", "not text"), (ROW * 3, "longer than")])
def test_an_unreadable_file_is_refused(run, content, cause, monkeypatch):
    monkeypatch.setattr(verify, "MAX_FILE_BYTES", 100)
    with pytest.raises(UserError, match=cause):
        run(content)


@pytest.mark.parametrize("path", ["nowhere.jsonl", "~no-such-user/nowhere.jsonl"])
def test_a_missing_file_is_refused(path):
    with pytest.raises(UserError, match=r"nowhere\.jsonl cannot be read"):
        verify_file(path)


def test_the_command_reads_a_pipe_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rlvr", "verify", "-"]
    done = subprocess.run(command, input=ROW, capture_output=True, check=True, cwd=Path(__file__).parents[2])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert json.loads(done.stdout) == RIGHT
    assert "rlvr.rewards.boxed" in imported
    assert not imported & {"torch", "transformers", "numpy", "sympy", "hydra"}
