"""Carry an edit made on a typed model over to the stored JSON, of which the model knows a part."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import Any

from kconflict._json.diff import same
from kconflict._json.encode import ModelJson, canonical

# The fields by which Kubernetes' own lists identify their elements, in order of preference.
_MERGE_KEYS = ("uid", "mountPath", "devicePath", "name", "containerPort", "port", "key", "type")


def rebase(stored: Any, before: Any, after: Any) -> Any:
    """Return `stored` with the changes that turned `before` into `after`."""
    # Keep `stored`, as a model may spell a value, such as a time, differently from the server.
    if same(before, after):
        return stored
    if all(isinstance(value, dict) for value in (stored, before, after)):
        merged = {key: item for key, item in stored.items() if key in after or key not in before}
        for key, item in after.items():
            if key not in before:
                merged[key] = item
            elif key in stored:
                merged[key] = rebase(stored[key], before[key], item)
            elif not same(before[key], item):  # Skip an untouched default of the model's.
                merged[key] = item
        return merged
    lists = all(isinstance(value, list) for value in (stored, before, after))
    if lists and len(stored) == len(before):
        sources = pair_up(before, after)
        return [
            rebase(stored[sources[at]], before[sources[at]], item) if at in sources else item
            for at, item in enumerate(after)
        ]
    return after


def pair_up(before: list[Any], after: list[Any]) -> dict[int, int]:
    """Map each index of `after` to the index that its element had in `before`, if it had one."""
    sources: dict[int, int] = {}
    unclaimed = dict.fromkeys(range(len(before)))
    clue: Callable[[Any], Hashable]
    for clue in (_origin, canonical, merge_key):
        if len(sources) == len(after) or not unclaimed:
            return sources
        candidates = defaultdict[Hashable, deque[int]](deque)
        for index in unclaimed:
            candidates[clue(before[index])].append(index)
        candidates.pop(None, None)
        for at, item in enumerate(after):
            if at not in sources and (matches := candidates.get(clue(item))):
                sources[at] = matches.popleft()
                del unclaimed[sources[at]]
    # The remaining elements are new, or are edited copies of elements that have no merge key.
    unmatched = [at for at in range(len(after)) if at not in sources]
    if len(unmatched) == len(unclaimed):
        for at, index in zip(unmatched, unclaimed, strict=True):
            if _resembles(before[index], after[at]):
                sources[at] = index
    return sources


def _origin(item: Any) -> Hashable:
    """Identify an element by the model it was encoded from, which an edit in place keeps."""
    return id(item.origin) if isinstance(item, ModelJson) else None


def merge_key(item: Any) -> Hashable:
    """Return the field and value that identify an element of a list, or None if it has none."""
    if isinstance(item, dict):
        for key in _MERGE_KEYS:
            if key in item:
                return key, canonical(item[key])
    return None


def _resembles(old: Any, new: Any) -> bool:
    """Return whether `new` looks like an edited copy of `old`."""
    if not (isinstance(old, dict) and isinstance(new, dict)) or merge_key(old) != merge_key(new):
        return False
    shared = old.keys() & new.keys()
    # Accept it if half of the fields are untouched, or if it has just one field.
    untouched = sum(same(old[key], new[key]) for key in shared)
    return 2 * untouched >= len(old) or len(old) == len(shared) == 1
