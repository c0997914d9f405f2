"""The fields that kopf keeps in an object for itself, which are none of the program's work."""

import copy
import json
import re
from collections.abc import Callable
from typing import Any

from kconflict._address import Address
from kconflict._json.diff import Path
from kconflict._json.encode import Json
from kconflict.testing._check.edits import changed_fields
from kconflict.testing._http import HttpRequest
from kconflict.testing._patches import apply_patch
from kconflict.testing._statuses import StatusError

# `run_kopf` adds the name that an operator has chosen for kopf's finalizer.
KOPF_FINALIZERS = {"kopf.zalando.org/KopfFinalizerMarker"}
# The fields that the storages of `run_kopf` have written since the check began.
KOPF_FIELDS: set[Path] = set()

# A kopf in another process is known only by its usual names, which may have another prefix.
_KEY = re.compile(
    r"(.+\.)?kopf\.zalando\.org/.+|(.+/)?(last-handled-configuration.*|touch-dummy|kopf-managed)"
)
_PROGRESS = re.compile(r'\{"started": ?".*"retries": ?\d')
IN_THE_STATUS = ("/status/kopf", "/status/*/dummy")


def noting_fields(store: Callable[..., None]) -> Callable[..., None]:
    """Wrap a method of one of kopf's storages, to learn which fields it puts into a patch."""

    def store_and_note(*, patch: Json, **keywords: Any) -> None:
        before = copy.deepcopy(dict(patch))
        store(patch=patch, **keywords)
        KOPF_FIELDS.update(changed_fields(before, dict(patch)))

    return store_and_note


def is_kopfs_patch(request: HttpRequest) -> bool:
    return request.method == "PATCH" and request.is_kopfs


def patched(request: HttpRequest, at: Address, stored: Json) -> Json:
    """Return `stored` as one of kopf's patches would leave it, if it were let through."""
    patch = json.loads(request.body)
    if isinstance(patch, list):
        patch = [operation for operation in patch if operation["op"] != "test"]
    try:
        return apply_patch(at, stored, request.headers.get_content_type(), patch)
    except StatusError:  # The object has changed since kopf saw it, so go by the paths alone.
        is_for_finalizers = all(one["path"].startswith("/metadata/finalizers") for one in patch)
        return stored if is_for_finalizers else {}


def without_kopfs_finalizer(item: Json) -> Json:
    metadata = dict(item.get("metadata", {}))
    if kept := [one for one in metadata.pop("finalizers", ()) if one not in KOPF_FINALIZERS]:
        metadata["finalizers"] = kept
    return {**item, "metadata": metadata}


def is_kopfs_entry(key: str, value: Any) -> bool:
    """Tell whether an entry of a map is an annotation of kopf's, or a handler's progress."""
    if isinstance(value, dict):
        return {"started", "retries", "success", "failure"} <= value.keys()
    if ("metadata", "annotations", key) in KOPF_FIELDS:
        return True
    return isinstance(value, str) and bool(_KEY.fullmatch(key) or _PROGRESS.match(value))
