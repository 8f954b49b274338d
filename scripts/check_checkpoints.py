"""Trains a checkpoint of each native family, and opens it under transformers 4.57 and under the installed version.

Each has scaled RoPE and two stop tokens. The older transformers goes into a venv of its own, which borrows this one's
torch. The exit status is 1 if logits, prompts or the place where `generate` stops differ.
"""

import json
import site
import subprocess
import sys
import tempfile
import venv
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

OLDER = "transformers==4.57.*"
ROPE = {
    "qwen3": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "qwen2": {"rope_type": "linear", "factor": 4.0},
    "llama": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}<|im_start|>"
)


def write_source(folder: Path, family: str) -> None:
    """config.json names one stop token, and the tokenizer the other."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(words[:3])
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {**ROPE[family], "rope_theta": 1e6}
    options = {"num_hidden_layers": 2, "max_position_embeddings": 256, "initializer_range": 0.3, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(words), rope_parameters=rope, **shape, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=words[2], chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)


def train(folder: Path, family: str) -> Path:
    import rlvr

    write_source(folder / "source", family)
    rows = [{"problem": f"{number} + 1", "answer": number + 1} for number in range(4)]
    settings = {"prompt.template": "{problem}", "train.steps": 60, "train.prompts_per_step": 4, "optim.lr": 1e-2}
    settings |= {
        "sft.target": "answer",
        "rollout.max_new_tokens": 16,
        "wandb.mode": "disabled",
        "run.dir": folder / "run",
    }
    with redirect_stdout(sys.stderr):
        return rlvr.sft(model=folder / "source", data=rows, settings=settings).last


def read(checkpoint: str) -> dict[str, list]:
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": "2 + 1"}]
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(chat, return_dict=True)
    ids = torch.tensor([prompt["input_ids"]])
    written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=64, do_sample=False)
    logits = model(torch.arange(200)[None]).logits[0, -1]
    stops = sorted(model.generation_config.eos_token_id)
    return {"ids": written[0].tolist(), "logits": logits.tolist(), "stops": stops}


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(older := Path(scratch, "venv"), with_pip=True)
        subprocess.run([older / "bin/pip", "install", "--quiet", "--no-compile", OLDER], check=True)
        (next(older.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
        checkpoints = [str(train(Path(scratch, family), family)) for family in ROPE]
        version, *theirs = json.loads(subprocess.check_output([older / "bin/python", __file__, *checkpoints]))
        holds = version.startswith("4.57")
        for family, new, old in zip(ROPE, map(read, checkpoints), theirs, strict=True):
            gap = (torch.tensor(new["logits"]) - torch.tensor(old["logits"])).abs().max().item()
            stops = new["ids"] == old["ids"] and new["ids"][-1] == 2 and new["stops"] == old["stops"] == [0, 2]
            print(f"{family}, {version} and {transformers.__version__}: logits within {gap:.1e}; same stop: {stops}")
            holds &= stops and gap < 1e-4
    return int(not holds)


if __name__ == "__main__":
    if sys.argv[1:]:  # in the older venv
        print(json.dumps([transformers.__version__, *map(read, sys.argv[1:])]))
    else:
        sys.exit(main())
