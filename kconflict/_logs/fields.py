"""Read what a record's numbers, flags and short texts say about the work."""

import functools
import re
from typing import cast

from kconflict._recognise.wording import says_gave_up_or_failed

_TRIES = re.compile(r"attempt|retr(?:y|ies)|tries|^try|requeue", re.IGNORECASE)
_LIMIT = re.compile(r"max|limit|total", re.IGNORECASE)
_DURATION = re.compile(r"after|delay|wait|backoff|sec|time|_in$|_ms$|_s$", re.IGNORECASE)
_FAILURES = re.compile(r"(?:^|_)(?:fail(?:ed|ures?)|errors|error_count)(?:_|$)", re.IGNORECASE)
_OUTCOMES = frozenset({"action", "decision", "outcome", "result", "state", "status"})
_CODES = frozenset({"code", "status", "status_code", "http_status"})
_IS_FLAG = re.compile(r"^(?:will|can|should|is)|able$", re.IGNORECASE)  # `retry=0` is a count.
_FLAGS = {"false": False, "no": False, "true": True, "yes": True}


def ends_the_work(fields: list[tuple[str, object]]) -> bool:
    """Return whether the fields say that no retry will come.

    Examples are `will_retry=False`, and `attempt=5` beside `max_attempts=5`.
    """
    tries: list[float] = []
    limits: list[float] = []
    for key, value in fields:
        if not matters(key):
            continue
        if isinstance(value, str) and len(value) < 40:
            value = int(value) if value.isdecimal() else _FLAGS.get(value.lower(), value)
        if _reads_as_the_end(key, value):
            return True
        if type(value) in (int, float) and _TRIES.search(key) and not _DURATION.search(key):
            is_limit = _LIMIT.search(key) or (key == "attempts" and "attempt" in dict(fields))
            (limits if is_limit else tries).append(cast(float, value))
    return bool(tries and limits) and max(tries) >= min(limits)


def counts_another(fields: list[tuple[str, object]], held: int) -> bool:
    """Return whether the fields show more failures than the `held` conflicts.

    Examples are `failed=7` beside one conflict, and `status=500`.
    """
    for key, value in fields:
        if isinstance(value, int) and value != 409 and matters(key):
            is_error_code = key in _CODES and 400 <= value < 600
            if is_error_code or (value > held and _FAILURES.search(key)):
                return True
    return False


@functools.lru_cache(maxsize=1024)
def matters(key: str) -> bool:
    """Return whether a field of this name can affect a verdict. Cached, as few names do."""
    named = key in _OUTCOMES or key in _CODES or _TRIES.search(key) or _FAILURES.search(key)
    return bool(named) or _reads_as_the_end(key, True) or _reads_as_the_end(key, False)


def _reads_as_the_end(key: str, value: object) -> bool:
    """Return whether one field says that the work was abandoned or has failed.

    The field is turned into a phrase, so that the word lists for messages serve here too.
    """
    if isinstance(value, str) and key in _OUTCOMES:
        return len(value) < 200 and says_gave_up_or_failed(value)
    if says_gave_up_or_failed(key) or key.endswith(("final", "last")):
        return value is True  # A flag such as `gave_up` counts only if it is set.
    if value is False or (value == 0 and _IS_FLAG.search(key)):
        return says_gave_up_or_failed(f"{key} false") or says_gave_up_or_failed(f"non {key}")
    if isinstance(value, str):
        return len(value) < 200 and says_gave_up_or_failed(f"{key} {value}")
    backwards = " ".join(reversed(key.split("_")))
    return value == 0 and says_gave_up_or_failed(f"{key} 0. {backwards} 0")
