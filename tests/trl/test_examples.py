"""Each example runs under both libraries, with only its import changed."""

import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.trl.scripts import CHAT

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/trl").glob("*.py"))
IMPORT = "from rlvr.trl import "


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.stem)
def test_the_example_runs_under_both_libraries(example, tmp_path, monkeypatch):
    tiny.write_tokenizer(model := tiny.write_model(tmp_path / "model"), chat_template=CHAT)
    monkeypatch.setattr(sys, "argv", [example.name, str(model)])
    source, found = example.read_text(), []
    assert source.count("rlvr") == source.count(IMPORT) == 1
    for library in ("rlvr.trl", "trl"):
        (tmp_path / library).mkdir()
        monkeypatch.chdir(tmp_path / library)
        exec(compile(source.replace(IMPORT, f"from {library} import "), example.name, "exec"), script := {})
        trainer = script["trainer"]
        assert type(trainer).__module__.startswith(library)
        logs = trainer.state.log_history
        assert any(log.get("grad_norm") for log in logs)
        # Which checkpoint is the best, and so is kept, depends on the samples.
        saved = {path.parent for path in Path().rglob("model.safetensors") if "rlvr-" not in str(path)}
        for folder in saved:
            assert AutoModelForCausalLM.from_pretrained(folder) and AutoTokenizer.from_pretrained(folder).chat_template
        names = {name for log in logs for name in log if "reward" in name or "judge" in name}
        found.append(([log["step"] for log in logs], names, len(saved)))
    assert found[0] == found[1]
