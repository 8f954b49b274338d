from pathlib import Path

import pytest

from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main

OWN = {
    "base": "defaults: [train, _self_]\noptim:\n  lr: 1.0e-5\n",
    "inherits": "defaults: [base, _self_]\n",
    "chooses": "defaults: [train, _self_, {override experiment: math}]\n",
    "experiment/on_math": "# @package _global_\ndefaults: [math, _self_]\n",
    "experiment/own_rate": "# @package _global_\ndefaults: [math, _self_]\noptim:\n  lr: 2.0e-6\n",
    "optim/slow": "lr: 3.0e-6\n",
    "optim/decayed": "decay: linear\n",
}


@pytest.mark.parametrize(
    ("name", "overrides", "rate"),
    [
        ("inherits", ["experiment=book"], 1e-5),
        (None, ["experiment=own_rate"], 2e-6),
        (None, ["+optim=slow"], 3e-6),
        (None, ["optim={lr:3e-6}"], 3e-6),
        ("chooses", [], 6e-5),
        (None, ["experiment=on_math"], 6e-5),
        (None, ["+optim=decayed"], 9e-5),
    ],
)
def test_lora_raises_a_rate_of_ours_and_never_one_that_the_user_wrote(name, overrides, rate):
    for file, text in OWN.items():
        Path("own", file).parent.mkdir(exist_ok=True)
        Path("own", f"{file}.yaml").write_text(text)
    assert compose_jobs([*overrides, "lora.rank=8"], config_dir="own", config_name=name)[0].optim.lr == rate


def test_a_resume_that_names_its_experiment_again_keeps_the_adapters_rate(overrides):
    command = [*(override for override in overrides if "optim.lr" not in override), "experiment=book", "lora.rank=2"]
    assert main(["train", *command, "train.steps=1", "run.dir=run"]) == 0
    for resume in (["resume=run"], ["resume=auto", "run.dir=run"]):
        assert compose_jobs([*command, *resume])[0].optim.lr == 3e-4
    assert compose_jobs([*command, "resume=run", "optim.lr=1e-5"])[0].optim.lr == 1e-5
