"""What the manual's examples take for granted: models, data files, hub data sets and earlier runs."""

import json
import re
import shutil
from pathlib import Path

import pandas
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlvr.cli.main import main
from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct", "OWNER/NAME", "openai-community/gpt2"]
MODELS += ["Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base", "Qwen/Qwen3-1.7B"]
SPECIAL, BOXES = ["<|im_end|>", "<|im_start|>"], [rf"\boxed{{{number}}}" for number in range(12, 28)]


def write_model(folder):
    """It reads any text. Mostly it writes a box or stops, so rollouts are short and now and then right."""
    words = [*SPECIAL, *BOXES, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny.write_model(folder, words=words, num_hidden_layers=1, max_position_embeddings=4096, tie_word_embeddings=False)
    model = tiny.load_reference(folder)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0], model.model.norm.weight[0] = 50, 1
        model.lm_head.weight[:, 0] = torch.tensor([1.4, 0, *[1] * len(BOXES), *[0] * 256])
    model.save_pretrained(folder)
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    template = (EXAMPLES / "calculator/template.jinja").read_text()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=SPECIAL[0], chat_template=template).save_pretrained(
        folder
    )


def sums(count, start=0):
    return [{"problem": f"{n} - {n - 12 - n % 16}", "answer": 12 + n % 16} for n in range(start, start + count)]


def fetch(source):
    """In place of the hub's download."""
    from datasets import Dataset

    def split(*span):
        return Dataset.from_list(
            [{**row, "solution": rf"\boxed{{{row['answer']}}}", "level": 1} for row in sums(*span)]
        )

    splits = {"test": split(20, 9000)} | ({} if source.id.endswith("MATH-500") else {"train": split(1200, 5000)})
    return source.revision or "0" * 40, splits


def _in_verl(row):
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": f"{row['problem']} Give the answer after ####."}],
        "reward_model": {"style": "rule", "ground_truth": str(row["answer"])},
        "extra_info": {"question": row["problem"]},
    }


def _files():
    numbers = range(120)
    code = [{"problem": f"Write f(a), which adds {n}.", "tests": [f"assert f(1) == {n + 1}"]} for n in numbers]
    check = "def check(candidate):\n    assert candidate(1) == {}\n"
    scripts = [(n, json.dumps({"inputs": ["1"], "outputs": [str(n)]})) for n in numbers]
    return {
        **dict.fromkeys(["problems.csv", "problems.jsonl", "train.csv", "math.jsonl"], sums(450)),
        "dev.csv": sums(10, 1000),
        "test.csv": sums(10, 2000),
        "quiz.csv": [{**row, "options": "12 to 27"} for row in sums(10)],
        "train.parquet": list(map(_in_verl, sums(40))),
        "test.parquet": list(map(_in_verl, sums(10, 1000))),
        "chats.jsonl": [
            {"messages": [{"role": "user", "content": row["problem"]}, {"role": "assistant", "content": "Some."}]}
            for row in sums(120)
        ],
        "countdown.parquet": [{"nums": [n, 2, 3], "target": n + 5} for n in range(4, 224)],
        "code.jsonl": code,
        "mbpp.jsonl": [{"text": row["problem"], "test_list": [*row["tests"], "assert f(0) >= 0"]} for row in code],
        "apps.parquet": [{"question": f"Print {n} times the input.", "input_output": tests} for n, tests in scripts],
        "HumanEval.jsonl.gz": [
            {"prompt": f'def f(a):\n    """Add {n}."""\n', "test": check.format(n + 1), "entry_point": "f"}
            for n in numbers
        ],
    }


def furnish(page):
    """Writes into the working directory whatever the text of a page names."""
    shutil.copytree(EXAMPLES, "examples", ignore=shutil.ignore_patterns("checkpoints", "__pycache__"))
    write_model(Path(MODEL))
    for folder in (Path(), Path("examples/capitals"), Path("examples/guess")):  # a folder of its name comes first
        for name in MODELS:
            if not (folder / name).exists():
                shutil.copytree(MODEL, folder / name)
    for name, rows in _files().items():
        if name in page:
            _write_rows(Path(name), pandas.DataFrame(rows))
    Path("prompt.txt").write_text("Question: {problem}\nAnswer:")
    Path("my_configs/experiment").mkdir(parents=True)
    Path("my_configs/experiment/mine.yaml").write_text("# @package _global_\ndefaults: [quickstart]\n")
    Path("my_configs/mine.yaml").write_text("defaults: [train, _self_]\ntrain: {steps: 2}\n")
    runs = {
        "checkpoints/RUN": ["train", "experiment=quickstart", "train.steps=50", "checkpoint.keep=9"],
        "checkpoints/SWEEP": ["train", "--multirun", "experiment=quickstart", "train.steps=2", "seed=0,1"],
        "RUN_A": ["train", "experiment=quickstart", "train.steps=2"],
        "RUN_B": ["train", "experiment=quickstart", "train.steps=3"],
        "EVALUATION": ["eval", "experiment=quickstart"],
    }
    code = "".join(re.findall(r"^```.*?^```$", page, re.MULTILINE | re.DOTALL))
    for folder, command in runs.items():
        assert folder not in code or main([*command, f"run.dir={folder}"]) == 0, folder


def _write_rows(path, table):
    if path.suffix == ".csv":
        table.to_csv(path, index=False)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        table.to_json(path, orient="records", lines=True)
