import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

from tests import tiny


def records(file):
    """A .wandb file is a 7-byte header, then LevelDB log blocks."""
    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def history(run):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for file in sorted(run.glob("wandb/offline-run-*/*.wandb"))
        for record in records(file)
        if record.HasField("history")
    ]


def test_with_no_key_every_step_goes_to_one_offline_run(train, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    changes = ["wandb.mode=auto", "resume=auto", f"data.dev_path={tiny.write_problems(tmp_path / 'dev.jsonl', 3, 50)}"]
    train(*changes, "train.steps=2")
    run = train(*changes)

    rows = history(run)
    assert [row["step"] for row in rows if "reward/reward_mean" in row] == [1, 2, 1, 2, 3, 4]
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 2, 0, 2, 4]
    assert len({file.name for file in run.glob("wandb/offline-run-*/*.wandb")}) == 1


def test_online_with_no_key_is_logged_offline(train, capsys):
    assert history(train("wandb.mode=online"))
    assert "wandb login" in capsys.readouterr().err


def test_a_wandb_failure_does_not_stop_training(train, capsys):
    run = train("wandb.mode=offline", "wandb.project=not/allowed")
    assert "W&B failed" in capsys.readouterr().err
    assert len(tiny.read_log(run, "metrics")) == 4
