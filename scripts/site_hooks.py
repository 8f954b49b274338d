"""MkDocs hooks. The manual links to files beside docs/, as it should on a forge, and the site gets a page for each."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
OUTSIDE = re.compile(r"\]\(\.\./([\w./-]+)\)")
LANGUAGES = {".py": "python", ".sh": "sh", ".yaml": "yaml"}


def on_files(files, config):
    linked = {path for page in files.documentation_pages() for path in OUTSIDE.findall(page.content_string)}
    for path in sorted(linked | {"CHANGELOG.md"}):
        files.append(File.generated(config, _address(path), content=_content(path)))
    return files


def on_page_markdown(markdown, **_):
    markdown = OUTSIDE.sub(lambda link: f"]({_address(link[1])})", markdown)
    # A forge needs a bar in a table's code escaped, and Python-Markdown would show the backslash.
    return markdown.replace(r"`\|`", "`|`")


def _address(path):
    if path == "CHANGELOG.md":
        return "changelog.md"
    return f"repository/{path}" if path.endswith(".ipynb") else f"repository/{path}.md"


def _content(path):
    target = ROOT / path
    if path == "CHANGELOG.md" or path.endswith(".ipynb"):
        return target.read_text(encoding="utf-8").replace("](docs/", "](")
    page = f"---\nsearch: {{exclude: true}}\n---\n# {path}\n"
    for file in sorted(filter(Path.is_file, target.iterdir())) if target.is_dir() else [target]:
        page += f"\n## {file.name}\n" * target.is_dir()
        page += f"\n````{LANGUAGES.get(file.suffix, 'text')}\n{file.read_text(encoding='utf-8').rstrip()}\n````\n"
    return page
