import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import trl
from transformers import HfArgumentParser

from rlvr import UserError
from rlvr.trl import GRPOConfig
from rlvr.trl.config import HONOURED, IGNORED
from tests.trl.scripts import make_trainer

REFUSED = {
    "accelerator_config": {"split_batches": True},
    "auto_find_batch_size": True,
    "debug": "underflow_overflow",
    "deepspeed": "zero3.json",
    "delta": 0.0,
    "entropy_coef": 0.01,
    "generation_kwargs": {"num_beams": 2},
    "ignore_data_skip": True,
    "log_completions_hub_repo": "me/completions",
    "min_p": 0.1,
    "multi_objective_aggregation": "normalize_then_sum",
    "neftune_noise_alpha": 5.0,
    "off_policy_mask_threshold": 0.0,
    "optim_args": "rank=4",
    "optim_target_modules": ["mlp"],
    "parallelism_config": {"tp_size": 2},
    "repetition_penalty": 1.1,
    "router_aux_loss_coef": 0.1,
    "save_on_each_node": True,
    "sync_ref_model": True,
    "top_entropy_quantile": 0.0,
    "use_adaptive_entropy": True,
    "vllm_structured_outputs_regex": "[0-9]+",
}


def defaults(config):
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(config)
    }


def test_the_options_and_their_defaults_are_trls():
    assert defaults(GRPOConfig) == defaults(trl.GRPOConfig)


def test_every_option_of_trl_is_honoured_ignored_or_refused():
    names = defaults(trl.GRPOConfig).keys()
    assert sorted(name for name in (*HONOURED, *IGNORED, *REFUSED) if name in names) == sorted(names)


@pytest.mark.parametrize(
    "options", [{}, {"loss_type": "cispo", "scale_rewards": False}, {"generation_batch_size": 32}, {"fp16": True}]
)
def test_what_is_left_out_is_filled_in_as_in_trl(options):
    own, real = (config(use_cpu=True, **options).to_dict() for config in (GRPOConfig, trl.GRPOConfig))
    assert {name: own[name] for name in HONOURED} == {name: real[name] for name in HONOURED}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *REFUSED.items(),
        *(("loss_type", name) for name in ("bnpo", "sapo", "vespo")),
        ("optim", "adafactor"),
        ("lr_scheduler_type", "reduce_lr_on_plateau"),
        ("hub_strategy", "all_checkpoints"),
        ("max_completion_length", None),
        ("per_device_train_batch_size", 0),
        ("max_prompt_length", 256),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(name, value):
    with pytest.raises(UserError, match=name):
        GRPOConfig(**{name: value})


def test_the_manual_names_every_refused_option():
    page = (Path(__file__).parents[2] / "docs/trl.md").read_text()
    assert [name for name in REFUSED if f"`{name}`" not in page] == []


def test_an_option_that_is_set_later_is_refused_too(model_folder):
    trainer = make_trainer(model_folder)
    trainer.args.min_p = 0.1
    with pytest.raises(UserError, match="min_p"):
        trainer.train()


def test_options_that_are_spelt_out_as_off_are_accepted():
    assert GRPOConfig(top_k=None, min_p=0.0, generation_kwargs={}, use_vllm=False, tf32=False).ignored == []


def test_one_line_names_the_ignored_options(model_folder, capsys):
    precision = torch.backends.fp32_precision
    options = {"use_vllm": True, "tf32": True, "torch_compile": True, "optim": "paged_adamw_8bit", "disable_tqdm": None}
    kwargs = {"attn_implementation": "flash_attention_2"}
    trainer = make_trainer(model_folder, bf16=True, use_cpu=False, model_init_kwargs=kwargs, **options)
    (line,) = capsys.readouterr().out.splitlines()
    assert "options: tf32, torch_compile, use_vllm, attn_implementation." in line
    assert "importance correction" in line
    assert trainer.args.bf16 and trainer.args.tf32 and torch.backends.fp32_precision == precision


def test_options_parse_from_a_command_line():
    words = ["--output_dir", "out", "--beta", "0.1", "--chat_template_kwargs", '{"enable_thinking": false}']
    (args,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(words)
    assert (args.beta, args.chat_template_kwargs, args.ignored) == (0.1, {"enable_thinking": False}, [])


@pytest.mark.slow
def test_trl_need_not_be_installed(model_folder):
    script = f"""
import sys
sys.modules["trl"] = None
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from tests.trl.scripts import make_trainer
assert make_trainer({str(model_folder)!r}).train().global_step == 4
"""
    subprocess.run([sys.executable, "-c", script], check=True)
