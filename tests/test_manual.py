"""The manual's examples. A tiny local model stands in for the one that they would download."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.main import main
from rlvr.cli.parsers import parse
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "{% for each in messages %}{{ each.content }}<eos>{% endfor %}"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def commands(text):
    return [words for line in text.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def write_stand_in(folder):
    words = ["<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tiny.write_model(folder, words=words, num_hidden_layers=1, max_position_embeddings=512)
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", chat_template=CHAT).save_pretrained(folder)


def test_the_tutorial_works_as_written(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("checkpoints"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for language, text in blocks(ROOT / "docs/tutorial.md"):
        if language == "python":
            exec(text, {})
        for program, *arguments in commands(text) if language == "sh" else ():
            if not Path(DOWNLOADED).exists():
                write_stand_in(Path(DOWNLOADED))
            if program == "cd":
                monkeypatch.chdir(*arguments)
            else:
                assert (program, main(arguments)) == ("rlvr", 0), arguments
    assert "4 runs compared" in (tmp_path / "examples/capitals/checkpoints/sweep/report.html").read_text()


def test_the_notebook_runs_in_a_real_kernel_and_shows_its_progress(monkeypatch):
    write_stand_in(Path(DOWNLOADED))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    notebook = nbformat.read(ROOT / "examples/first_run.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert all(text in shown for text in ("step 3/6", "Resuming after step 3", "step 6/6"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_is_valid(page, tmp_path, monkeypatch):
    """Commands compose, but for those that name a stored run or a config of the reader's. Python and YAML run."""
    names = {}
    monkeypatch.setenv("WANDB_MODE", "disabled")
    for language, text in blocks(page) if page.stem not in ("tutorial", "study") else ():
        for words in commands(text) if language == "sh" else ():
            if "rlvr" in words[:-1] and words[0] != "cd":
                command, options = parse(words[words.index("rlvr") + 1 :])
                stored = re.search(r"resume=(?!auto)|eval\.run=|prompt\.file=", " ".join(words))
                if hasattr(options, "overrides") and not (stored or options.config_dir):
                    assert compose_jobs(options.overrides, options.multirun, command=command)
        if language == "yaml" and text.startswith("reward:"):
            (tmp_path / "mine.yaml").write_text(f"defaults: [train, _self_]\n{text}")
            assert compose_jobs([], config_dir=str(tmp_path), config_name="mine")
        if language == "python":
            code = compile(text, page.name, "exec")
            if not re.search(r"trl|checkpoints/", text):
                if DOWNLOADED in text and not Path(DOWNLOADED).exists():
                    write_stand_in(Path(DOWNLOADED))
                exec(code, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_the_public_names_are_the_listed_ones():
    listed = re.findall(r"`rlvr\.(\w+)`", (ROOT / "docs/interface.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(rlvr.__all__)
    assert all(getattr(rlvr, name) for name in listed)


@pytest.mark.slow
def test_the_study_works_as_written(tmp_path, monkeypatch):
    (tmp_path / "examples").mkdir()
    shutil.copy(ROOT / "examples/smallest.jsonl", tmp_path / "examples")
    monkeypatch.setenv("WANDB_MODE", "disabled")
    write_stand_in(Path(DOWNLOADED))
    for language, text in blocks(ROOT / "docs/study.md"):
        for program, *arguments in commands(text) if language == "sh" else ():
            assert (program, main(arguments)) == ("rlvr", 0), arguments
    result = rlvr.compare("checkpoints/study")
    (final,) = result["others"]
    assert sorted(group["seeds"] for group in result["groups"]) == [1, 3, 3]
    assert (final["split"], final["problems"]) == ("sealed", 100)
    seeds = {
        (group["settings"]["command"], group["settings"].get("optim.lr")): group["seeds"] for group in final["groups"]
    }
    assert seeds == {("eval", None): None, ("sft", 1e-4): 1, ("train", 1e-5): 3}
    assert Path("checkpoints/smallest-model/model.safetensors").is_file()
    assert not list(Path("checkpoints").rglob("optimizer.pt"))
