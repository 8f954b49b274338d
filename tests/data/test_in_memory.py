from dataclasses import replace
from fractions import Fraction

import datasets
import numpy
import pandas
import pytest

from rlvr.data.dataset import load_dataset
from rlvr.errors import UserError
from rlvr.rewards.boxed import BoxedReward
from rlvr.rewards.function import FunctionReward, TrainerState
from rlvr.types import Case
from rlvr.user_code import UserFunction
from tests.data.loading import DEFAULT, pairs

FORMS = {
    "list": lambda answers: [{"problem": f"p{n}", "answer": answer} for n, answer in enumerate(answers)],
    "frame": lambda answers: pandas.DataFrame({"problem": [f"p{n}" for n in range(len(answers))], "answer": answers}),
    "dataset": lambda answers: datasets.Dataset.from_pandas(FORMS["frame"](answers)).with_format("numpy"),
}


def given(data, reward=None):
    return load_dataset(replace(DEFAULT, path="object:data"), reward or BoxedReward(), {"object:data": data})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("answers", "reference"),
    [
        (numpy.float32([0.1]), "0.1"),
        (numpy.int64([2**62 + 1]), str(2**62 + 1)),
        ([numpy.float32([0.1])], "0.1"),
        ([numpy.array(["007"])], "007"),
    ],
)
def test_a_number_is_the_one_that_the_script_wrote(form, answers, reference):
    assert pairs(given(FORMS[form](answers))) == [("p0", reference)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("answers", "message"),
    [
        (numpy.float32([1, 123456789]), "loses digits"),
        ([1.0, 1e17], "loses digits"),
        ([1.0, float("nan")], "the answer is empty"),
        (pandas.array([1, None], "Int64"), "the answer is empty"),
        (pandas.array(["1", None], "string"), "the answer is empty"),
        ([numpy.array([1]), numpy.array([1, 2])], "not a number, a text or a list of one"),
    ],
)
def test_an_answer_that_a_file_could_not_have_is_refused_here_too(form, answers, message):
    with pytest.raises(UserError, match=rf"^data\[1\]: .*{message}"):
        given(FORMS[form](answers))


def test_a_data_set_is_read_in_the_order_that_the_script_selected():
    assert pairs(given(FORMS["dataset"]([5, 6, 7]).select([2, 0]))) == [("p2", "7"), ("p0", "5")]


def test_a_frames_named_index_is_a_column():
    assert pairs(given(FORMS["frame"]([5]).set_index("problem"))) == [("p0", "5")]


def test_a_chat_may_be_an_array_as_pandas_reads_it_from_parquet():
    pandas.DataFrame({"prompt": [[{"role": "user", "content": "p"}]], "answer": [1]}).to_parquet("a.parquet")
    assert given(pandas.read_parquet("a.parquet")).train[0].messages == (("user", "p"),)


@pytest.mark.parametrize("container", [list, pandas.DataFrame])
def test_a_reward_function_gets_a_copy_of_the_values_that_the_script_gave(container):
    row = {"prompt": "p", "graph": {1: (2, 3)}, "grid": numpy.eye(2), "share": Fraction(1, 3), "seen": {4}}
    reward = FunctionReward(UserFunction("f", lambda response, task: task, ""))
    (problem,) = given(container([row]), reward).train
    _, call = reward.job([Case("", problem)], TrainerState(0, 1))
    task = call()
    assert (task["graph"], task["share"], task["seen"]) == ({1: (2, 3)}, Fraction(1, 3), {4})
    assert task["grid"].trace() == 2
    assert task["grid"] is not row["grid"]


def test_a_row_that_holds_itself_is_refused():
    row = {"problem": "p", "answer": 1}
    row["left"] = row["right"] = row
    with pytest.raises(UserError, match=r"data\[0\]: .* nested more than 100 deep"):
        given([row])
