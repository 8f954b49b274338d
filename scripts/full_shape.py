"""Trains random weights of Qwen3-0.6B's full shape for two short steps, and compares logits with transformers.

It needs no download, about 14 GB of memory, and 9 GB in the temporary folder. Arguments are overrides.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

from rlvr.cli.main import main
from rlvr.kernels.head import token_logprobs
from rlvr.learner.packing import PackedBatch, Segment
from rlvr.models.folder import open_model
from rlvr.types import Completion

QWEN3_SMALL = Qwen3Config(
    vocab_size=151_936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    tie_word_embeddings=True,
    eos_token_id=151_643,
)
TOKENS = 151_669  # the output rows above have no token


def ends_in_an_even_digit(response: str, task: dict[str, str]) -> bool:
    """A reward that a random model earns half the time."""
    return response.endswith(tuple("02468"))


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(QWEN3_SMALL)
    print(f"{model.num_parameters():,} parameters")
    model.bfloat16().save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({str(index): index for index in range(TOKENS)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


@torch.no_grad()
def largest_logprob_error(folder: Path) -> float:
    ids, cpu = torch.randint(TOKENS, (48,)), torch.device("cpu")
    logits = Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids[None]).logits[0, 15:-1, :TOKENS]
    expected = logits.log_softmax(-1).gather(1, ids[16:, None])[:, 0]
    model = open_model(str(folder)).load(cpu, torch.float32)
    completion = Completion(tuple(ids[16:].tolist()), (0.0,) * 32, (0.0,) * 32, truncated=True)
    batch = PackedBatch([Segment(tuple(ids[:16].tolist()), (completion,), ((1.0,),))], cpu)
    hidden = model(batch.tokens, batch.positions, batch.attend)[batch.sources]
    return (token_logprobs(model, hidden, batch.targets, 1.0) - expected).abs().max().item()


def check(scratch: Path, overrides: list[str]) -> bool:
    write_model(scratch / "model")
    error = largest_logprob_error(scratch / "model")
    print(f"Log-probabilities differ from transformers' by at most {error:.1e}")
    (scratch / "problems.jsonl").write_text(json.dumps({"problem": " ".join(map(str, range(32)))}))
    settings = {
        "model.name": scratch / "model",
        "data.path": scratch / "problems.jsonl",
        "run.dir": scratch / "run",
        "prompt": "plain",
        "reward.function": "__main__.ends_in_an_even_digit",
        "rollout.max_new_tokens": 16,
        "train.steps": 2,
        "wandb.mode": "disabled",
    }
    if main(["train", *(f"{key}={value}" for key, value in settings.items()), *overrides]):
        return False
    steps = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    moved, alarmed = (any(step[key] for step in steps) for key in ("gradient_norm", "logprob_gap_alarm"))
    return error < 1e-4 and moved and not alarmed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        passed = check(Path(directory), sys.argv[1:])
    print("passed" if passed else "FAILED")
    sys.exit(not passed)
