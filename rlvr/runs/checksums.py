"""The record that a saved model keeps of its own bytes."""

import json
import shutil
import zlib
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rlvr.runs.shapes import CheckpointRecord, misshapen

RECORD = "checkpoint.json"
OPTIMIZER, ORDER = "optimizer.pt", "order.json"  # what only a resume reads


def write_record(folder: Path, record: Mapping[str, Any], patterns: Collection[str] = ("*",)) -> None:
    """Comes last, since it covers the other files."""
    paths = (path for pattern in patterns for path in folder.rglob(pattern) if path.is_file())
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    content = {**record, "files": _checksums(folder, names)}
    (folder / RECORD).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    follow_umask(folder, folder / RECORD)


def follow_umask(folder: Path, ordinary: Path) -> None:
    """safetensors lets only the owner read its files, and a copied file keeps the mode of its source."""
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_mode != ordinary.stat().st_mode:
            shutil.copymode(ordinary, path)


def read_record(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return None if misshapen(record, CheckpointRecord) else record


def altered_file(folder: Path, files: Mapping[str, Any]) -> str | None:
    """What is wrong with the first of `files` that is not as it was written."""
    if missing := [name for name in files if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    found = _checksums(folder, files)
    return next((f"{name} is cut or altered" for name in found if found[name] != files[name]), None)


def _checksums(folder: Path, names: Collection[str]) -> dict[str, dict[str, int]]:
    def checksum(name: str) -> dict[str, int]:
        crc = 0
        with (folder / name).open("rb") as file:
            while block := file.read(2**22):
                crc = zlib.crc32(block, crc)
            return {"bytes": file.tell(), "crc32": crc}

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(checksum, names), strict=True))
