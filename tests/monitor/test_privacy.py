import pytest

from rlvr.monitor.privacy import tracked_settings, without_paths


@pytest.mark.parametrize(
    "path", ["/home/ann/a.csv", "~ann/a.csv", "../ann/a.csv", r"C:\Users\ann\a.csv", r"\\host\ann\data\a.csv"]
)
def test_a_path_of_any_system_keeps_only_its_name_at_any_depth(path):
    assert without_paths({"data": {"sealed": [path], "path": path}}) == {"data": {"sealed": ["a.csv"], "path": "a.csv"}}


def test_what_is_no_path_stays():
    settings = {"model.name": "Qwen/Qwen3", "data.path": "object:data", "prompt.template": "/no_think {problem} a/b"}
    settings["eval.prompt.template"] = settings["prompt.template"]  # as a comparison has it
    assert without_paths(settings) == settings


def test_a_tracker_can_tell_prompts_apart_but_not_read_them():
    def sent(template, with_text=False):
        prompt = {"template": template, "chat": True, "thinking": True, "examples": []}
        return tracked_settings({"prompt": prompt, "run": {"dir": "/a/b"}, "resume": "/a/b"}, with_text)

    assert "secret" not in str(sent("secret {problem}"))
    assert sent("one") == sent("one") != sent("two")
    assert sent("one")["prompt"] | {"template": "one"} == sent("one", with_text=True)["prompt"]
    assert list(sent("one")) == ["prompt"]
