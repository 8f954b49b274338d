"""A stand-in for W&B's server on the loopback interface, and a reader of W&B's offline files."""

import gzip
import json
import re
import struct
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

from wandb.proto.wandb_internal_pb2 import Record


def records(file):
    """A .wandb file is a 7-byte header, then LevelDB log blocks."""
    data, at, pending = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(data):  # whole, or the last part
            yield Record.FromString(pending)
            pending = b""


def offline_files(run):
    return sorted(run.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime)


def history(file):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records(file)
        if record.HasField("history")
    ]


class Server(ThreadingHTTPServer):
    """Holds one run. At a stage named in `faults` it hangs, or answers with that status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults, self.struck, self.closing = {}, Event(), Event()
        self.rows, self.summary, self.run_ids, self.exit_codes, self.views = {}, {}, set(), [], []

    def steps(self, key):
        return [row["step"] for _, row in sorted(self.rows.items()) if key in row]

    def stream(self, body):
        files = body.get("files") or {}
        if chunk := files.get("wandb-history.jsonl"):
            self.rows.update(enumerate(map(json.loads, chunk["content"]), chunk["offset"]))
        if chunk := files.get("wandb-summary.json"):
            self.summary = json.loads(chunk["content"][-1])
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])
        return {"exitcode": None, "limits": {}}

    def query(self, body):
        name, given = re.search(r"(?:query|mutation) (\w+)", body["query"])[1], body.get("variables") or {}
        project = {"id": "1", "name": "rlvr", "entity": {"id": "1", "name": "team"}}
        if name == "UpsertBucket":
            self.run_ids.add(given.get("name") or given["id"])
            return {"upsertBucket": {"bucket": {"id": given["name"], "name": given["name"], "project": project}}}
        if name == "RunResumeStatus":
            return {"model": {**project, "bucket": self._resumable(given["name"]) if self.rows else None}}
        if name.lower().startswith("upsertview"):
            self.views.append(given)
            return {"upsertView": {"view": {"id": "1", "name": given["name"]}, "inserted": True}}
        if name == "CreateRunFiles":
            files = [{"name": file, "uploadUrl": f"{self.url}/upload"} for file in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if name == "ArtifactType":
            return {"project": None}
        if name == "Viewer":
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}", "teams": {"edges": []}}}
        return None

    def _resumable(self, name):
        return {
            "id": name,
            "name": name,
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.rows),
            "historyTail": json.dumps([json.dumps(self.rows[max(self.rows)])]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, data = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        streaming = self.path.endswith("file_stream")
        if not streaming and not self.path.endswith("graphql"):
            return self._answer(404, {})
        body = json.loads(gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data)
        stage = ("finish" if body.get("complete") else "log") if streaming else "init"
        if fault := server.faults.get(stage):
            server.struck.set()
            return server.closing.wait() if fault == "hang" else self._answer(fault, {"error": "refused"})
        if streaming:
            return self._answer(200, server.stream(body))
        answer = server.query(body)
        return self._answer(200, {"data": answer} if answer else {"errors": [{"message": "not part of the stand-in"}]})

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._answer(200, {})

    def _answer(self, status, body):
        data = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    """Every address that W&B's client knows is this server's, and it has a key."""
    with Server() as server:
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        for name in ("WANDB_BASE_URL", "WANDB__STATS_COREWEAVE_METADATA_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        for name in ("WANDB__DISABLE_STATS", "WANDB__DISABLE_MACHINE_INFO"):
            monkeypatch.setenv(name, "true")
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
