"""Reads back what each tracker stored: by name, each step with its value."""

import json
import sqlite3
from contextlib import closing


def tensorboard(run):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for file in sorted((run / "tensorboard").iterdir()):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


def mlflow(run):
    query = "SELECT key, step, value FROM metrics JOIN runs USING (run_uuid) WHERE lifecycle_stage = 'active'"
    found = {}
    for key, step, value in rows(run / "mlflow/mlflow.db", f"{query} ORDER BY step"):
        found.setdefault(key, []).append((step, value))
    return found


def trackio(run):
    found = {}
    for step, metrics in rows(run / "trackio/rlvr.db", "SELECT step, metrics FROM metrics ORDER BY step"):
        for key, value in json.loads(metrics).items():
            found.setdefault(key, []).append((step, value))
    return found


def rows(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchall()
