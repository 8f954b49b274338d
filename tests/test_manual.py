"""The manual's examples, on stand-ins. scripts/check_manual.py also runs the pages that take too long for here."""

import re
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest

import rlvr
from rlvr.cli.compose import compose_jobs
from rlvr.cli.parsers import parse
from scripts.check_manual import PAGES, ROOT, blocks, checkout_commands, commands, run_page
from tests import stand_ins


@pytest.fixture(autouse=True)
def untracked(isolated, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")


def read(name):
    return (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def test_the_tutorial_works_as_written():
    assert [line for line, _ in run_page(ROOT / "docs/tutorial.md")] == ["pip install ."]
    assert "4 runs compared" in Path("examples/capitals/checkpoints/sweep/report.html").read_text()


def test_the_readme_trains():
    assert [line for line, _ in run_page(ROOT / "README.md")] == ["scripts/quickstart.sh", "scripts/test.sh"]
    (folder,) = Path("checkpoints").iterdir()
    assert len(rlvr.load_run(folder).metrics) == 8


@pytest.mark.parametrize("name", ["boxed", "trl"])
def test_a_quick_page_runs_in_full(name):
    assert not list(run_page(ROOT / f"docs/{name}.md"))


def test_an_example_that_fails_is_not_passed_over(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nrlvr audit nowhere\n```\n")
    with pytest.raises(RuntimeError, match="rlvr audit nowhere ended with status 1"):
        list(run_page(tmp_path / "page.md"))


def test_a_checkouts_commands_are_found_in_blocks_and_in_sentences(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "`python scripts/a.py DATA` and `scripts/a.py`, then `seed=1`.\n\n"
        "```sh\nrlvr train\npython -m benchmarks.b  # slow\npython scripts/a.py DATA\n```\n"
    )
    assert checkout_commands([page]) == ["python -m benchmarks.b", "python scripts/a.py DATA"]


def test_every_script_and_benchmark_is_a_command_of_the_manual():
    given = " ".join(page.read_text(encoding="utf-8") for page in PAGES)
    files = [*ROOT.glob("scripts/*.py"), *ROOT.glob("benchmarks/*.py")]
    programs = [file for file in files if '__name__ == "__main__"' in file.read_text(encoding="utf-8")]
    assert programs
    assert [file.name for file in programs if not re.search(rf"python (-m )?\w+[./]{file.stem}\b", given)] == []


@pytest.mark.slow
def test_the_notebook_runs_in_a_real_kernel_and_shows_its_progress(monkeypatch):
    stand_ins.write_model(Path(stand_ins.MODEL))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/first_run.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, extra_arguments=["--HistoryManager.enabled=False"]).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert all(text in shown for text in ("step 3/6", "Resuming after step 3", "step 6/6"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_is_valid(page, tmp_path):
    """Commands compose, but for those that name a stored run or a file of the reader's."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {*re.findall(r"pip install .*?\.\[([\w-]+)\]", page.read_text(encoding="utf-8"))} <= extras.keys()
    for language, text in blocks(page):
        for words in commands(language, text):
            if "rlvr" in words[:-1]:
                command, options = parse(words[words.index("rlvr") + 1 :])
                stored = re.search(r"resume=(?!auto)|eval\.run=|prompt\.file=|:best", " ".join(words))
                if hasattr(options, "overrides") and not (stored or options.config_dir):
                    assert compose_jobs(options.overrides, options.multirun, command=command)
        if language == "yaml" and text.startswith("reward:"):
            (tmp_path / "mine.yaml").write_text(f"defaults: [train, _self_]\n{text}")
            assert compose_jobs([], config_dir=str(tmp_path), config_name="mine")
        if language == "python":
            compile(text, page.name, "exec")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], file


def test_the_public_names_are_the_listed_ones():
    listed = re.findall(r"`rlvr\.(\w+)`", read("interface"))
    assert sorted(listed) == sorted(rlvr.__all__)
    assert all(getattr(rlvr, name).__doc__ and f"::: rlvr.{name}\n" in read("api") for name in listed)


def test_the_interface_lists_every_command(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    offered = re.findall(r"^  ([a-z-]+) ", capsys.readouterr().out.partition("commands:")[2], re.MULTILINE)
    row = re.search(r"^\| Commands \| `rlvr (.*), with the flags", read("interface"), re.MULTILINE)[1]
    assert sorted(offered) == sorted(re.findall(r"([a-z-]+)`", row))


def test_the_home_page_leads_to_every_page():
    assert [page.name for page in PAGES[1:] if page.stem != "index" and f"]({page.name}" not in read("index")] == []


@pytest.mark.slow
def test_the_study_works_as_written():
    assert not list(run_page(ROOT / "docs/study.md"))
    result = rlvr.compare("checkpoints/study")
    (final,) = result["others"]
    assert sorted(group["seeds"] for group in result["groups"]) == [1, 3, 3]
    assert (final["split"], final["problems"]) == ("sealed", 100)
    seeds = {
        (group["settings"]["command"], group["settings"].get("optim.lr")): group["seeds"] for group in final["groups"]
    }
    assert seeds == {("eval", None): None, ("sft", 1e-4): 1, ("train", 1e-6): 3}
    assert Path("checkpoints/smallest-model/model.safetensors").is_file()
    assert not list(Path("checkpoints").rglob("optimizer.pt"))
