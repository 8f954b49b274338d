"""Tiny models with real tokenizers, written by transformers, and references computed with it."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlvr.config.training import LossConfig, OptimConfig, RolloutConfig
from rlvr.engine.cache import Capacity
from rlvr.engine.sampling import Sampling
from rlvr.engine.scheduler import Engine
from rlvr.kernels.random import stream_key
from rlvr.kernels.reference.decoding import REFERENCE_DECODING
from rlvr.kernels.reference.logprobs import LogprobKernels
from rlvr.learner.learner import Learner
from rlvr.learner.optimizer import Optimizer
from rlvr.models.folder import open_model
from rlvr.models.policies import NativePolicy
from rlvr.types import Completion, Group, Problem, Prompt, Rollout, TrainSample, Verdict

CPU = torch.device("cpu")
EOS, BOS = 0, 1
# A box is one token, so that a random model earns the boxed reward now and then.
WORDS = ["<eos>", "<bos>", "?", *"0123456789+= abcdefgh\n", *(rf"\boxed{{{n}}}" for n in range(7))]


def write_tokenizer(folder, words=WORDS, post=None, chat_template=None, eos="<eos>"):
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], unk_token="?"))
    backend.decoder = decoders.Fuse()
    if post:
        specials = [("<bos>", BOS), ("<eos>", EOS)]
        backend.post_processor = processors.TemplateProcessing(single=post, special_tokens=specials)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token=eos, pad_token=eos)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)


def write_model(folder, family="qwen3", words=WORDS, shard_size="1GB", dtype=torch.float32, **changes):
    """Every weight is random, norms and biases too, so that none can be misplaced unnoticed."""
    settings = {
        "vocab_size": len(words),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
        **({"head_dim": 16} if family == "qwen3" else {}),
    }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder, words)
    return Path(folder)


def write_problems(path, count=12, start=0):
    rows = [{"problem": f"{n} + {n % 3} =", "answer": n % 7} for n in range(start, start + count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def load(folder, dtype=torch.float32):
    return open_model(str(folder)).load(CPU, dtype)


def load_reference(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def reference_logprobs(reference, prompt, completion, temperature):
    """One whole sequence through transformers, with no cache, packing or chunks."""
    logits = reference(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), list(completion)]


def fix_logits(model, logits):
    """Make an untied decoder give these logits whatever it reads."""
    with torch.no_grad():
        for layer in model.layers:
            layer.out.weight.zero_()
            layer.down.weight.zero_()
        model.embedding.fill_(100.0)
        model.norm.weight.fill_(1.0)
        model.untied_head.zero_()
        model.untied_head[:, 0] = torch.as_tensor(logits)
    return model


def make_engine(
    model, temperature=0.8, top_p=0.9, stop_ids=(EOS,), new=12, kernels=REFERENCE_DECODING, capture=None, **others
):
    """`others` are fields of `Capacity` or of `Sampling`. By default the pool never fills."""
    rows, span, size = others.pop("rows", 16), others.pop("span", 40 + new), others.pop("block_size", 16)
    capacity = Capacity(rows, span, others.pop("blocks", rows * -(-span // size)), size)
    sampling = Sampling(temperature, top_p, temperature or 1.0, stop_ids, new, **others)
    return Engine(model, sampling, capacity, kernels, capture)


def sample(engine, prompts, stream, group_size=4):
    """A group of completions for each prompt, with the random streams that training would give them."""
    members = range(group_size)
    groups = [
        engine.add(prompt, [stream_key(*stream, number, member) for member in members])
        for number, prompt in enumerate(prompts)
    ]
    ended = {}
    while engine.busy:
        ended |= engine.step()
    for request in ended:
        engine.release(request)
    return [[ended[request] for request in group] for group in groups]


def make_learner(model, temperature=0.8, micro_batch_tokens=4096, recompute=False, kernels=None, **loss):
    policy = NativePolicy(None, model, kernels or LogprobKernels(), recompute)
    rollout = RolloutConfig(temperature=temperature, max_new_tokens=40)
    return Learner(
        policy, Optimizer(policy.parameters(), OptimConfig()), LossConfig(**loss), rollout, micro_batch_tokens
    )


def learn(learner, groups, advantages, rate=0.0):
    """One step of the learner on groups, with an advantage for each rollout."""
    pairs = zip(groups, advantages, strict=True)
    return learner.step([TrainSample.of_group(*pair, learner.loss.mask_truncated) for pair in pairs], rate)


def make_group(prompt, completions, rewards):
    """From the sampler's completions, or from plain lists of ids."""
    rollouts = []
    for each, reward in zip(completions, rewards, strict=True):
        if not isinstance(each, Completion):
            each = Completion(tuple(each), (0.0,) * len(each), (0.0,) * len(each), truncated=each[-1] != EOS)
        rollouts.append(Rollout(each, "", Verdict(reward, "correct" if reward else "wrong", None)))
    return Group(Prompt(Problem("", None, {}, "test"), tuple(prompt)), tuple(rollouts))


def read_log(run, name):
    return [json.loads(line) for line in (Path(run) / f"{name}.jsonl").read_text().splitlines()]


def assert_same_run(run, other):
    """Bit for bit: the logs but for their timings, and the newest checkpoint's weights and moments."""

    def untimed(run, log):
        timed = ("_seconds", "_per_second", "_gib")
        return [{key: value for key, value in each.items() if not key.endswith(timed)} for each in read_log(run, log)]

    for log in ("metrics", "rollouts", "evals"):
        assert untimed(run, log) == untimed(other, log)
    ours, theirs = (max(each.glob("step-*")) for each in (run, other))
    (weights,) = ours.glob("*.safetensors")
    assert weights.read_bytes() == (theirs / weights.name).read_bytes()
    torch.testing.assert_close(torch.load(ours / "optimizer.pt"), torch.load(theirs / "optimizer.pt"), atol=0, rtol=0)


def saved_steps(run):
    return sorted(int(each.parent.name[5:]) for each in run.glob("step-*/*.safetensors"))


if __name__ == "__main__":
    write_problems(write_model(sys.argv[1]) / "problems.jsonl")
