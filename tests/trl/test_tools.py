"""With a model that always makes the same call, the real TRL and we must play the same episodes."""

from pathlib import Path

import pytest
import trl

import rlvr.trl
from rlvr.cli.main import main
from tests import chats
from tests.tool_use import add, broken, call, write_caller
from tests.trl.scripts import make_trainer

ROWS = [{"prompt": [{"role": "user", "content": f"{n} + 1?"}]} for n in range(2)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("broken", {"max_tool_calling_iterations": 2, "max_completion_length": 400}),
        ("add", {"max_completion_length": 80}),  # the third result does not fit
        ("add", {"max_completion_length": 30}),  # the second action is cut
    ],
)
def test_episodes_rewards_and_metrics_are_trls(tmp_path, name, options):
    words = ["<tool_call>", call(name).removeprefix("<tool_call>").removesuffix("</tool_call>"), "</tool_call>"]
    folder = write_caller(tmp_path / "model", words, chats.template("qwen2_5"), certain=True)

    def trained(library):
        seen = []

        def reward(completions, completion_ids, **_):
            seen.append((completions, completion_ids))
            return [0.0] * len(completions)

        small = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "output_dir": library.__name__}
        trainer = make_trainer(folder, library, reward, ROWS, {"tools": [add, broken]}, **options, **small)
        trainer.train()
        logged = trainer.state.log_history[0]
        return seen, {key: logged[key] for key in logged if key.startswith(("tools/", "completions/", "num_tokens"))}

    (ours, our_metrics), (theirs, their_metrics) = trained(rlvr.trl), trained(trl)
    assert ours == theirs
    assert our_metrics == pytest.approx(their_metrics)
    assert our_metrics["tools/failure_frequency"] == (name == "broken")


def test_a_given_template_is_saved_with_the_model_and_the_card_names_the_base_and_the_tools(tmp_path, capsys):
    folder, template = write_caller(tmp_path / "model", ["a"]), chats.template("qwen2_5")
    given = {"tools": [add], "settings": {"model.chat_template": template}}
    small = {"max_steps": 1, "per_device_train_batch_size": 2, "num_generations": 2, "output_dir": "out"}
    trainer = make_trainer(
        folder, rlvr.trl, lambda completions, **_: [0.0, 1.0], ROWS, given, save_strategy="steps", **small
    )
    trainer.model.name_or_path = "someone/base"
    trainer.train()
    trainer.save_model("saved")
    assert Path("saved/chat_template.jinja").read_text() == template
    assert "for a copy of the starting model" in capsys.readouterr().out

    assert main(["export", "out", "merged"]) == 1
    assert "out/rlvr-1" in capsys.readouterr().err
    assert main(["export", "out/rlvr-1", "merged"]) == 0
    card = Path("merged/README.md").read_text()
    assert all(text in card for text in ("base_model: someone/base", "name: add", "were chats", "1 step of"))
