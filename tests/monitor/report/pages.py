"""Reads a report as a browser's parser would, and edits a run's logs."""

import json
from html.parser import HTMLParser

from rlvr.cli.report import write_report

HOSTILE = "<script>alert(1)</script></div><img src=x> \x1b[2J\x9b\r\u202e [bold]b[/x] {{ 7*7 }} \ud800 數"
AS_TEXT = r"<script>alert(1)</script></div><img src=x> \x1b[2J\x9b\r\u202e [bold]b[/x] {{ 7*7 }} \ud800 數"


class Page(HTMLParser):
    """`sections` has each section's pieces of text, and `tags` each element with its attributes."""

    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.sections, self._section = path.read_text(encoding="utf-8"), [], {}, "head"
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "section":
            self._section = dict(attributes)["id"]

    def handle_data(self, data):
        if data.strip():
            self.sections.setdefault(self._section, []).append(data.strip())

    def text(self, section):
        return " ".join(self.sections[section])


def report(*runs):
    output = runs[0].parent / "page.html"
    write_report([str(run) for run in runs], str(output))
    return Page(output)


def write_log(run, name, records):
    (run / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
