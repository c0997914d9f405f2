"""The edits that kconflict makes itself. Each returns a new object, and does no I/O."""

from kconflict._json.encode import Json


def with_finalizer(finalizer: str, present: bool, item: Json) -> Json:
    old = item["metadata"].get("finalizers") or []
    if (finalizer in old) == present:
        return item
    new = [*old, finalizer] if present else [other for other in old if other != finalizer]
    return {**item, "metadata": {**item["metadata"], "finalizers": new}}
