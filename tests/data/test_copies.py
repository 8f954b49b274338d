import pytest

from rlvr.config.inputs import DataConfig, PromptConfig
from rlvr.data.dataset import load_dataset
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from tests.data.loading import evaluation, load, write
from tests.rewards.examples import alone, always_right


def rows(*pairs):
    return write("a.jsonl", [{"problem": text, "answer": answer, "id": n} for n, (text, answer) in enumerate(pairs)])


def test_copies_of_a_development_problem_are_one_problem_and_training_keeps_them_all():
    path = rows(("a", "0.5"), ("b", "2"), ("A ", "1/2"), ("b", "2"), ("b", "2"))
    data = evaluation(path=path)
    assert ([problem.text for problem in data.dev], data.copies, data.samples(4)) == (["a", "b"], 2, 8)
    assert len(load(path).train) == 5


@pytest.mark.parametrize(
    "read", [lambda **options: evaluation(**options).dev, lambda path, **options: load(path, **options).train]
)
def test_copies_with_different_answers_are_all_bad_rows(read):
    path = rows(("a", "1"), ("b", "2"), ("a", "3"))
    with pytest.raises(
        UserError, match=r"row 1: copies of this problem have different answers, '1' .* '3' \(a.jsonl, row 3"
    ):
        read(path=path)
    assert [problem.text for problem in read(path=path, on_bad_row="drop")] == ["b"]


def test_rows_that_differ_in_what_the_model_or_a_reward_function_reads_are_no_copies():
    quiz = [{"problem": "Which?", "options": text, "answer": n, "id": n} for n, text in enumerate("xy")]
    dev = write("dev.jsonl", [*quiz, *(row | {"id": 9} for row in quiz)])
    config = DataConfig(path=write("a.jsonl", ["other"]), dev_path=dev)
    for data in (
        load_dataset(config, BoxedReward(), {}, prompt=PromptConfig("{problem} {Options}")),
        load_dataset(config, alone(always_right), {}),
    ):
        assert (len(data.dev), data.copies) == (2, 2)
