"""llama.cpp's batched benchmark. It reads one prompt for all rows, and feeds them random tokens, so it draws none."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import gguf
import torch

from benchmarks.workload import Batch, Report, Timing, Work
from rlvr.models.folder import open_model
from rlvr.models.weights import unfused


def sample(work: Work, batches: Sequence[Batch], report: Report) -> None:
    """The prefill gives each row its first token, so there is one pass fewer than there are tokens."""
    rows, passes, threads, own = work.group_size, work.new_tokens - 1, torch.get_num_threads(), work.settings
    for (prompt,) in batches:
        sizes = {"-npp": prompt.length, "-ntg": passes, "-npl": rows, "-c": prompt.length + rows * passes}
        options = {"-m": own["gguf"], "-fa": own["flash"], "-t": threads, "-tb": threads, **sizes}
        words = [own["binary"], "-pps", "-kvu", "--output-format", "jsonl", *sum(options.items(), ())]
        found = _figures(list(map(str, words)))
        report(Timing(found["t"], found["pl"] * (found["tg"] + 1)))


def write_gguf(name: str, path: Path) -> None:
    """In float32, and for timing only: it has no tokenizer, and Llama's heads are not put in llama.cpp's order."""
    folder = open_model(name)
    model, config = folder.load(torch.device("cpu"), torch.float32), folder.general.config
    spec, writer = model.spec, gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(spec.vocab)
    writer.add_context_length(spec.context)
    writer.add_embedding_length(spec.hidden)
    writer.add_feed_forward_length(spec.mlp)
    writer.add_block_count(spec.layers)
    writer.add_head_count(spec.heads)
    writer.add_head_count_kv(spec.kv_heads)
    writer.add_key_length(spec.head_dim)
    writer.add_value_length(spec.head_dim)
    writer.add_layer_norm_rms_eps(spec.norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], spec.layers)
    for theirs, weight in unfused(spec, dict(model.named_parameters())).items():
        writer.add_tensor(names.get_name(theirs, try_suffixes=(".weight", ".bias")), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _figures(command: list[str]) -> dict[str, float]:
    """It prints from a thread that it does not wait for, so now and then it ends well without having printed."""
    for _ in range(8):
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if lines := [line for line in result.stdout.splitlines() if line.startswith("{")]:
            return json.loads(lines[-1])
        if result.returncode:
            break
    raise RuntimeError(f"llama.cpp gave no timing:\n{result.stderr[-2000:]}")
