"""LoRA, quantised weights and export, against PEFT."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.learner.optimizer import Optimizer
from tests import tiny
from tests.rewards.examples import starts_with_a_digit

SIGNAL = "reward.function=tests.rewards.examples.starts_with_a_digit"
IDS = torch.tensor([[3, 4, 5, 9, 7]])
ROWS = [{"problem": f"{n} + 1 =", "answer": n} for n in range(6)]
SETTINGS = {
    "prompt": "plain",
    "rollout.max_new_tokens": 6,
    "train.steps": 3,
    "optim.lr": 1e-2,
    "wandb.mode": "disabled",
}


def with_adapter(folder, **options):
    """By PEFT, with both of each pair of matrices far from 0."""
    model = peft.get_peft_model(tiny.load_reference(folder), peft.LoraConfig(r=4, lora_alpha=6, **options))
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1)
    return model.eval()


def logits(model):
    return model(IDS).logits.detach()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("family", "backend", "options", "recompute"),
    [
        ("qwen3", "native", {"target_modules": "all-linear"}, False),
        ("qwen2", "native", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True}, True),
        ("qwen3", "transformers", {"target_modules": "all-linear"}, True),
        ("gpt2", "auto", {"target_modules": "all-linear"}, False),
    ],
)
def test_an_adapter_of_pefts_trains_on_with_pefts_gradient(
    train, tmp_path, monkeypatch, family, backend, options, recompute
):
    model, seen = with_adapter(tiny.write_model(tmp_path / "base", family), **options), {}
    model.save_pretrained("adapter")
    step = Optimizer.step

    def spy(optimizer, rate):
        seen.update(zip(optimizer.masters, [gradient.clone() for gradient in optimizer.gradients], strict=True))
        return step(optimizer, rate)

    monkeypatch.setattr(Optimizer, "step", spy)
    changes = f"model.backend={backend}", f"train.recompute={recompute}", "train.steps=1", "train.prompts_per_step=3"
    run = train("model.name=adapter", SIGNAL, *changes)
    records = tiny.read_log(run, "rollouts")
    for record in records:
        logprobs = tiny.reference_logprobs(model, record["prompt_ids"], record["completion_ids"], 0.8)
        (-record["advantage"] * logprobs.sum() / len(records)).backward()
    expected = {
        name.replace(".default", ""): each.grad for name, each in model.named_parameters() if each.requires_grad
    }
    assert sum(map(torch.numel, seen.values())) == sum(map(torch.numel, expected.values()))
    order = [name for name in expected if "lora_A" in name]
    for name, gradient in seen.items():
        # The A matrices of one fused product lie on one another.
        parts = order[order.index(name) :][: len(gradient) // 4] if "lora_A" in name else [name]
        torch.testing.assert_close(gradient, torch.cat([expected[part] for part in parts]), atol=1e-5, rtol=1e-4)
    assert tiny.read_log(run, "metrics")[0]["logprob_gap"] < 1e-5
    assert json.loads((run / "manifest.json").read_text())["kernels"] == ("c" if backend == "native" else "torch")


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_peft_opens_a_checkpoint_and_the_export_gives_the_same_logits(train, tmp_path, family):
    base, dev = tiny.write_model(tmp_path / "base", family), tiny.write_problems(tmp_path / "dev.jsonl", 3, start=50)
    changes = (
        f"model.name={base}",
        f"data.dev_path={dev}",
        "lora.rank=4",
        "loss=grpo",
        "loss.kl=0.1",
        SIGNAL,
        "eval.every=2",
    )
    train(*changes, "train.steps=2")
    run = train(*changes, "resume=auto")
    tiny.assert_same_run(run, train(*changes, name="unbroken"))
    first, *later = (metrics["kl"] for metrics in tiny.read_log(run, "metrics"))
    assert first == 0 < min(later)
    assert main(["audit", str(run)]) == main(["eval", f"eval.run={run}"]) == main(["export", str(run), "out"]) == 0

    adapted = logits(peft.PeftModel.from_pretrained(tiny.load_reference(base), run / "step-000004"))
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(run / "step-000004")), adapted)
    torch.testing.assert_close(logits(tiny.load_reference("out")), adapted, atol=1e-5, rtol=1e-5)
    assert (adapted - logits(tiny.load_reference(base))).abs().max() > 1e-2
    assert not {"optimizer.pt", "adapter_config.json"} & {file.name for file in Path("out").iterdir()}
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in Path("out").iterdir())
    assert all(text in Path("out/README.md").read_text() for text in ("{problem}", "lora.rank: 4", "eval at step 4"))
    assert main(["eval", "model.name=out", f"data.path={tmp_path / 'problems.jsonl'}", "eval.split=train"]) == 0


def test_export_takes_a_step_and_a_dtype_and_overwrites_nothing(train, capsys):
    run = train(SIGNAL, "checkpoint.every=2")
    assert main(["export", str(run), "half", "--step", "2", "--dtype", "bfloat16"]) == 0
    expected = {name: weight.bfloat16() for name, weight in load_file(run / "step-000002/model.safetensors").items()}
    torch.testing.assert_close(load_file("half/model.safetensors"), expected, atol=0, rtol=0)
    assert AutoModelForCausalLM.from_pretrained("half").dtype == torch.bfloat16
    assert main(["export", str(run), "~no-such-user/model"]) == 0
    assert Path("~no-such-user/model/config.json").is_file()  # as in a shell
    for arguments, message in ((["half"], "never overwritten"), (["new", "--step", "best"], "Choose from 2, 4")):
        assert main(["export", str(run), *arguments]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_loaded_model_ends_with_what_the_adapter_learned(model_folder, wrapped):
    model = with_adapter(model_folder, target_modules=["v_proj"]) if wrapped else tiny.load_reference(model_folder)
    before, settings = logits(model), SETTINGS | ({} if wrapped else {"lora.rank": 4})
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    run = rlvr.train(model=model, tokenizer=tokenizer, data=ROWS, rewards=starts_with_a_digit, settings=settings)
    expected = logits(peft.PeftModel.from_pretrained(tiny.load_reference(model_folder), run.last))
    torch.testing.assert_close(logits(model), expected, atol=1e-5, rtol=1e-5)
    assert (expected - before).abs().max() > 1e-2
    assert main(["export", str(run.path), "out"]) == 0


def test_an_adapter_finds_a_base_that_has_moved_and_refuses_one_that_has_changed(
    train, refusal, model_folder, tmp_path
):
    shutil.copytree(model_folder, "base")
    run = train("model.name=base", "lora.rank=2", SIGNAL)
    Path("base").rename("moved")
    assert "which is missing" in refusal(f"model.name={run / 'step-000004'}")
    assert main(["train", f"resume={run}", "model.name=moved", "train.steps=5"]) == 0
    tiny.write_model(tmp_path / "moved", initializer_range=0.5)
    assert "which has changed since" in refusal(f"model.name={run / 'step-000005'}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            ["lora.rank=2", "lora.targets=[q_proj,query]"],
            "has query, which matches no linear layer but the head. Choose from q_proj",
        ),
        (["lora.targets=[q_proj]"], "Add lora.rank=16"),
        (["model.quantize=nf4"], "Add lora.rank=16"),
        (["model.quantize=nf4", "lora.rank=2", "model.backend=native"], "Set model.backend=auto"),
        (["model.dtype=float16", "optim.master_weights=false"], "Set optim.master_weights=true"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_cure(refusal, changes, message):
    assert message in refusal(*changes)


def test_an_adapter_that_is_more_than_lora_is_refused(refusal, model_folder):
    with_adapter(model_folder, target_modules=["q_proj"], use_dora=True).save_pretrained("adapter")
    assert "merge_and_unload" in refusal("model.name=adapter")


@pytest.mark.parametrize("changes", [["optim.state=8bit"], ["lora.rank=2", "model.quantize=nf4"]])
def test_a_missing_extra_is_named(refusal, monkeypatch, changes):
    monkeypatch.setattr("rlvr.errors.find_spec", lambda _: None)
    assert "pip install '.[quantize]'" in refusal(*changes)


def test_the_default_rate_suits_lora_and_a_given_one_stays():
    def rate(*overrides):
        return compose_jobs(["lora.rank=8", *overrides])[0].optim.lr

    assert (rate(), rate("experiment=math"), rate("optim.lr=3e-6")) == (9e-5, 6e-5, 3e-6)


@pytest.mark.parametrize(
    "changes",
    [
        ["model.quantize=nf4", "lora.rank=8", "optim.lr=3e-3"],
        ["optim.state=8bit", "optim.lr=5e-3"],
        ["model.dtype=float16", "optim.lr=5e-3"],
    ],
    ids=["nf4", "8bit", "float16"],
)
def test_a_small_cards_setting_learns_and_resumes_exactly(train, tmp_path, changes):
    folder = tiny.write_model(tmp_path / "model", hidden_size=64, intermediate_size=128)
    changes = *changes, f"model.name={folder}", SIGNAL, "train.prompts_per_step=4", "rollout.max_new_tokens=2"
    train(*changes, "train.steps=5")
    run = train(*changes, "train.steps=12", "resume=auto")
    tiny.assert_same_run(run, train(*changes, "train.steps=12", name="unbroken"))
    rewards = [metrics["reward_mean"] for metrics in tiny.read_log(run, "metrics")]
    assert sum(rewards[-3:]) / 3 > sum(rewards[:2]) / 2 + 0.3
    assert main(["audit", str(run)]) == 0
    if "optim.state=8bit" in changes:
        assert torch.load(run / "step-000012/optimizer.pt")["layers.0.down.weight"]["state1"].dtype == torch.uint8
    if "model.quantize=nf4" in changes:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
        base = AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map={"": "cpu"})
        assert main(["export", str(run), "out"]) == 0
        expected = logits(peft.PeftModel.from_pretrained(base, run / "step-000012"))
        torch.testing.assert_close(logits(tiny.load_reference("out")), expected, atol=1e-3, rtol=1e-3)


def test_an_overflow_in_float16_skips_the_update_is_counted_and_resumes_exactly(train, monkeypatch, model):
    monkeypatch.setattr("rlvr.learner.optimizer._FIRST_SCALE", 2.0**21)
    changes = "model.dtype=float16", SIGNAL, "train.prompts_per_step=4", "checkpoint.every=1", "checkpoint.keep=20"
    train(*changes, "train.steps=2")
    run = train(*changes, "train.steps=12", "resume=auto")
    tiny.assert_same_run(run, train(*changes, "train.steps=12", name="unbroken"))
    steps = tiny.read_log(run, "metrics")
    skipped = sum(metrics["update_skipped"] for metrics in steps)
    assert (steps[0]["update_skipped"], steps[-1]["update_skipped"]) == (True, False)
    assert (steps[-1]["overflows"], steps[-1]["loss_scale"]) == (skipped, 2.0 ** (21 - skipped))
    assert tiny.load(run / "step-000001").embedding.equal(model.embedding)


def test_the_kl_terms_reference_is_the_adapter_that_the_run_started_from(train, model_folder):
    with_adapter(model_folder, target_modules=["q_proj", "down_proj"]).save_pretrained("adapter")
    changes = "model.name=adapter", SIGNAL, "loss=grpo", "loss.kl=0.1"
    train(*changes, "train.steps=2")
    run = train(*changes, "resume=auto")
    tiny.assert_same_run(run, train(*changes, name="unbroken"))
    first, *later = (metrics["kl"] for metrics in tiny.read_log(run, "metrics"))
    assert first < 1e-9 < min(later)


@pytest.mark.parametrize(
    ("family", "options"),
    [("phimoe", {"num_local_experts": 4}), ("mamba", {"state_size": 4, "tie_word_embeddings": False})],
)
def test_peft_opens_the_default_adapter_of_a_model_with_routers_or_recurrent_state(train, tmp_path, family, options):
    base = tiny.write_model(tmp_path / "base", family, **options)
    run = train(f"model.name={base}", "lora.rank=2", SIGNAL, "train.steps=2", "train.prompts_per_step=4")
    assert main(["export", str(run), "out"]) == 0
    adapted = logits(peft.PeftModel.from_pretrained(tiny.load_reference(base), run / "step-000002"))
    torch.testing.assert_close(logits(tiny.load_reference("out")), adapted, atol=1e-4, rtol=1e-4)
    assert not adapted.equal(logits(tiny.load_reference(base)))


def test_an_adapter_names_the_base_that_was_loaded_and_no_script_beside_it_is_exported(model_folder):
    (shutil.copytree(model_folder, Path("base")) / "upload.py").write_text("TOKEN = 1")

    def move(metrics):
        Path("base").rename("away") if metrics["step"] == 1 else None

    settings = SETTINGS | {"lora.rank": 2}
    run = rlvr.train(model="base", data=ROWS, rewards=starts_with_a_digit, callbacks=[move], settings=settings)
    Path("away").rename("base")
    assert main(["export", str(run.path), "out"]) == 0
    assert not [*Path("out").glob("*.py"), *run.last.glob("*.py")]


def test_an_adapter_on_another_adapter_is_refused(refusal, model_folder):
    model = with_adapter(model_folder, target_modules=["q_proj"])
    model.save_pretrained("first")
    model.active_peft_config.base_model_name_or_path = "first"
    model.save_pretrained("second", save_embedding_layers=False)
    assert "which is an adapter too" in refusal("model.name=second")


def test_an_adapter_whose_start_changed_its_base_is_refused(refusal, model_folder):
    with_adapter(model_folder, target_modules=["q_proj"], init_lora_weights="pissa").save_pretrained("adapter")
    assert "changed the weights of its base" in refusal("model.name=adapter")


def test_a_rate_in_a_config_of_your_own_stands_though_it_equals_the_default():
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text("# @package _global_\noptim:\n  lr: 3.0e-6\n")
    assert compose_jobs(["experiment=mine", "lora.rank=8"], config_dir="own")[0].optim.lr == 3e-6


def test_sft_probe_baseline_and_report_take_an_adapter(overrides, tmp_path):
    base = tiny.write_model(tmp_path / "base", "gpt2", words=[*tiny.WORDS, *"\\{}ox"])
    common = [*overrides, "rollout.max_new_tokens=12", "train.steps=2"]
    assert main(["sft", *common, f"model.name={base}", "lora.rank=2", "sft.target=answer", "run.dir=warm"]) == 0
    assert main(["probe", *common, "model.name=warm/step-000002", "probe.problems=2"]) == 0
    assert main(["eval", *common, "model.name=warm", f"eval.baseline={base}", "eval.split=train"]) == 0
    assert main(["report", "warm"]) == main(["audit", "warm"]) == 0
