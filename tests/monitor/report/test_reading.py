import shutil

from rlvr.monitor.report.reading import differences, read_study
from tests import tiny


def read_runs(paths):
    return list(read_study(paths).runs.values())


def test_runs_of_one_name_are_told_apart_and_a_run_named_twice_counts_once(train, tmp_path):
    first = train("train.steps=1", name="a/run")
    shutil.copytree(first, tmp_path / "b/run")
    assert [run.name for run in read_runs(["a/run", "b/run/", "a", str(first)])] == ["a/run", "b/run"]


def test_an_edited_data_file_is_a_difference(train, tmp_path):
    before = train("train.steps=1", name="before")
    tiny.write_problems(tmp_path / "problems.jsonl", 13)
    after = train("train.steps=1", name="after")
    assert list(differences(read_runs([str(before), str(after)]))) == ["training problems' hash"]
