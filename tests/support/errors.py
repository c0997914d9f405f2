"""Errors and captured data for the tests that need no server."""

import json
from pathlib import Path

from kubernetes.client import ApiException


def rows(name):
    lines = (Path(__file__).parents[1] / "data" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


STATUSES = {row["id"]: row for row in rows("statuses")}
STALE = STATUSES["stale_put_core"]["body"]["message"]


def api_error(status_id, name="demo"):
    row = STATUSES[status_id]
    error = ApiException(status=row["http_status"], reason="Conflict")
    error.body = json.dumps(row["body"]).replace("demo", name)
    return error


def conflict(name="demo"):
    return api_error("stale_put_core", name)


def caused(error, cause):
    """`raise error from cause`"""
    error.__cause__ = error.__context__ = cause
    return error


def during(error, handled):
    """`error`, raised while handling `handled`."""
    error.__context__ = handled
    return error
