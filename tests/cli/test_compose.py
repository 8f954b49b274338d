import re
from pathlib import Path

import pytest

from rlvr.api import prepare
from rlvr.cli.compose import compose_jobs
from rlvr.config.inputs import ModelConfig
from rlvr.config.presets import CONFIGS
from rlvr.config.schema import KEYS
from rlvr.config.training import OptimConfig
from rlvr.errors import UserError


def config(*overrides, **options):
    (only,) = compose_jobs(overrides, **options)
    return only


def test_the_defaults_are_the_reference_run():
    default = config()
    assert default.model == ModelConfig("Qwen/Qwen3-0.6B-Base", "da87bfb608c14b7cf20ba1ce41287e8de496c0cd", "auto")
    rollout, train = default.rollout, default.train
    assert (rollout.group_size, rollout.temperature, rollout.top_p, rollout.max_new_tokens) == (8, 0.8, 0.9, 512)
    assert (train.steps, train.prompts_per_step, default.data.name, default.loss.name) == (50, 1, "math", "reinforce")
    assert (default.optim, default.logprob_temperature) == (OptimConfig(3e-6, 0.0, 1.0, True), 0.8)
    assert r"\boxed{}" in default.prompt.template
    assert not default.prompt.chat


def test_the_book_experiment_is_the_published_recipe():
    book = config("experiment=book")
    assert (book.optim, book.logprob_temperature) == (OptimConfig(1e-5, 0.01, 1.0, False), 1.0)
    assert not book.data.shuffle


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda file: file.stem)
def test_every_shipped_config_composes(file):
    chosen = config(f"{file.parent.name}={file.stem}")
    assert (chosen == config()) == (file.stem in ("math", "boxed", "reinforce") and file.parent.name != "experiment")


def test_every_key_is_documented():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z_.]+)` \|", manual, re.MULTILINE)) == {
        *KEYS,
        "experiment",
        "data",
        "prompt",
        "loss",
    }


def test_the_pin_belongs_to_its_model():
    assert config("model.name=other/model").model.revision is None
    assert config("experiment=quickstart").model.revision is None
    assert config("model.name=other/model", "model.revision=1234e5").model.revision == "1234e5"


@pytest.mark.parametrize("name", ["數學 (1).csv", "a,b=c.csv", "it's {1}.csv", "007"])
def test_paths_need_no_quoting(name):
    assert config(f"data.path=~/{name}").data.path == str(Path.home() / name)
    assert config(f"run.dir={name}").run.dir == str(Path.cwd() / name)


def test_a_template_on_the_command_line_keeps_its_latex():
    assert config(r"prompt.template={problem}, in \boxed{}").prompt.template == r"{problem}, in \boxed{}"


def test_a_sweep_has_every_combination_and_a_folder_for_each():
    jobs = compose_jobs(["seed=range(2)", "optim.lr=1e-5,2e-5", "run.dir=sweep"], multirun=True)
    assert [(job.seed, job.optim.lr) for job in jobs] == [(0, 1e-5), (0, 2e-5), (1, 1e-5), (1, 2e-5)]
    assert [job.run.dir for job in jobs] == [str(Path.cwd() / "sweep" / str(index)) for index in range(4)]


def test_configs_from_the_users_own_folder():
    folder = Path("my (configs) é")
    (folder / "experiment").mkdir(parents=True)
    (folder / "experiment/mine.yaml").write_text("# @package _global_\ntrain:\n  steps: 7\n")
    (folder / "top.yaml").write_text("defaults: [train, _self_]\nseed: 5\n")
    assert config("experiment=mine", config_dir=str(folder)).train.steps == 7
    assert config("data=gsm8k", config_dir=str(folder), config_name="top").seed == 5

    (folder / "top.yaml").write_text("defaults: [train, _self_]\noptim:\n  lr: ${tiny.lr}\n")
    assert config("lora.rank=2", config_dir=str(folder), config_name="top").optim.lr == config().tiny.lr

    (folder / "experiment/mine.yaml").write_text("# @package _global_\ntrain:\n  stesp: 7\n")
    with pytest.raises(UserError, match=r"Did you mean train.steps"):
        config("experiment=mine", config_dir=str(folder))
    (folder / "experiment/mine.yaml").rename(folder / "experiment/book.yaml")
    with pytest.raises(UserError, match="Rename it"):
        config(config_dir=str(folder))


def test_a_template_file_is_read_as_it_is_and_stored_as_text(tmp_path):
    template = "Résous ${x}$: {problem}\n\\boxed{}, ???"
    (tmp_path / "提示 (1).txt").write_text(template + "\n", encoding="utf-8-sig", newline="\r\n")
    (config,) = compose_jobs(["prompt.file=提示 (1).txt"])
    assert (config.prompt.template, config.prompt.file) == (template, None)


@pytest.mark.parametrize(
    "value", ["[試験 (1).csv, owner/name:test]", "試験 (1).csv,owner/name:test", "['試験 (1).csv','owner/name:test']"]
)
def test_sealed_sources_need_no_quoting(tmp_path, value):
    (config,) = compose_jobs([f"data.sealed={value}"])
    assert config.data.sealed == (str(tmp_path / "試験 (1).csv"), "owner/name:test")


def test_a_folder_called_tiny_does_not_shadow_the_tiny_policy(tmp_path):
    (tmp_path / "tiny").mkdir()
    assert [config(f"model.name={name}").model.name for name in ("tiny", "./tiny")] == ["tiny", str(tmp_path / "tiny")]


@pytest.mark.parametrize("command", ["train", pytest.param("sft", marks=pytest.mark.slow)])
@pytest.mark.parametrize("file", sorted(CONFIGS.glob("[!c]*/*.yaml")), ids=lambda file: file.stem)
def test_python_reads_each_preset_as_hydra_does(file, command):
    settings = {"loss": "gspo", "train.steps": 7, file.parent.name: file.stem}
    assert prepare(command, {"settings": settings})[0] == config(
        *map("{}={}".format, *zip(*settings.items(), strict=True)), command=command
    )


def test_hydras_own_names_for_the_folder_set_the_runs(tmp_path):
    assert config("hydra.run.dir=試験 (1)").run.dir == str(tmp_path / "試験 (1)")
    jobs = compose_jobs(["hydra.sweep.dir=out", "seed=0,1"], multirun=True)
    assert [job.run.dir for job in jobs] == [str(tmp_path / "out" / number) for number in "01"]
    (tmp_path / "mine.yaml").write_text("defaults: [train, _self_]\nhydra:\n  run:\n    dir: seed-${seed}\n")
    assert config("seed=4", config_dir=".", config_name="mine").run.dir == str(tmp_path / "seed-4")
    with pytest.raises(UserError, match="has no effect"):
        config("hydra.sweep.subdir=x")


@pytest.mark.parametrize("choice", ["experiment=math", "loss=dapo"])
def test_a_group_may_be_chosen_with_a_plus(choice):
    assert config(f"+{choice}") == config(choice) != config()


def test_a_step_of_too_many_rollouts_is_refused():
    assert config("train.prompts_per_step=65536")
    with pytest.raises(UserError, match="at most 524,288 rollouts"):
        config("rollout.group_size=4096", "train.prompts_per_step=65536")
