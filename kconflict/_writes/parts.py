"""Refuse an edit that `mutate` made outside the object, where it would be lost.

Such an edit is either returned, as `obj["spec"] | {...}` is, or made to a value that the client had
already copied into the object.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from kconflict._clients import edit_context
from kconflict._clients.registry import as_mapping, json_names
from kconflict._json.diff import same
from kconflict._json.encode import Encoder, Json, to_json

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Parts:
    """A context manager that tracks the dicts, lists and models of an object during `mutate`."""

    def __init__(self, given: Any, owners: list[Json]) -> None:
        self._given = given
        encoder = Encoder(owners)
        self.before: Json = encoder.to_json(given)
        self._had = encoder.parts  # Every part so far.
        # What the client has copied: each dict or list, its members then, and the client's copy.
        self._copied: list[tuple[Any, Any, Any]] = []
        self._is_open = True
        for cls in set(map(type, self._had)):
            edit_context.observe_model(cls)

    def __enter__(self) -> Self:
        self._token = edit_context.OBSERVER.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_open = False  # A task that `mutate` started keeps a copy of the context.
        with suppress(ValueError):  # An abandoned coroutine is closed in another context.
            edit_context.OBSERVER.reset(self._token)

    def note_part(self, part: object) -> None:
        if self._is_open:
            self._had += _parts_of(part).values()

    def note_copy(self, original: object, copy: object) -> None:
        if not self._is_open or original is copy:
            self.note_part(original)
            return
        for part in _parts_of(original).values():
            if isinstance(part, dict | list):
                self._copied.append((part, _members(part), copy))

    def refuse_edited_originals(self, edited: object) -> None:
        """Raise if a value was edited after the client had copied it into `edited`."""
        if not self._copied:
            return
        held = _parts_of(edited)
        # Assigning a value again brings its edits in, so only its last copy counts.
        latest = {id(part): (part, then) for part, then, copy in self._copied if id(copy) in held}
        for key, (part, then) in latest.items():
            if key not in held and _members(part) != then:
                raise TypeError(
                    f"mutate edited a {type(then).__name__} after it had put it in the object. "
                    "This client stores a copy, so that edit would be lost. Finish the value "
                    "before you assign it, or edit it through the object, as in "
                    'obj.data["a"] = "1". Nothing was written.'
                )

    def edited_object(self, returned: Any) -> Any:
        """Return the object that `mutate` has left: the one it was given, or the one it returned.

        A dict, list or model that is returned must be the whole object, a part that it has or had,
        or empty. Parts are allowed because a lambda that ends in `pop` or `setdefault` returns one.
        """
        if returned is None or any(part is returned for part in self._had):
            return self._given
        if inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise TypeError(
                "mutate returned a generator, whose edits never ran. Nothing was written."
            )
        fields = as_mapping(returned)
        if fields is not None and self._is_whole(returned, fields):
            return returned
        if _is_empty_or_scalar(returned, fields) or self._is_part(returned):
            return self._given
        is_manifest = fields is not None and ("metadata" in fields or "spec" in fields)
        raise TypeError(
            f"mutate returned a {'manifest' if is_manifest else type(returned).__name__} that is "
            "neither the whole object nor a part of it, so an edit in it would be lost. Edit the "
            "object in place and return nothing, or return a copy of the whole object. Nothing was "
            "written."
        )

    def _is_whole(self, returned: object, fields: Mapping[str, Any]) -> bool:
        metadata = as_mapping(fields.get("metadata")) or {}
        # An object has no uid before it is created.
        key = "uid" if "uid" in self.before["metadata"] else "name"
        # A dict that was made from a model must use JSON's names, as `to_dict()` may not.
        is_in_form = isinstance(returned, type(self._given)) or "apiVersion" in fields
        return is_in_form and metadata.get(key) == self.before["metadata"].get(key)

    def _is_part(self, value: object) -> bool:
        """Return whether `value` is in the object, or equals a part that it has or had."""
        held = _parts_of(self._given)
        copies = [copy for part, _, copy in self._copied if part is value]
        if any(id(one) in held for one in (value, *copies)):
            return True
        try:
            wanted = to_json(value)
        except (TypeError, ValueError):
            return False
        return _has_equal(self.before, wanted) or _has_equal(to_json(self._given), wanted)


def _has_equal(whole: Any, wanted: Any, *, is_top: bool = True) -> bool:
    """Return whether `wanted` equals `whole` or a part of it.

    Selectors and the metadata of templates are passed over. New labels for the object itself often
    equal them, and would be lost.
    """
    if same(whole, wanted):
        return True
    if isinstance(whole, dict):
        passed_over = ("selector",) if is_top else ("selector", "metadata")
        whole = [member for key, member in whole.items() if key not in passed_over]
    return isinstance(whole, list) and any(_has_equal(one, wanted, is_top=False) for one in whole)


def _parts_of(value: Any) -> dict[int, Any]:
    """Return `value` and every dict, list and model in it, by id. Start to observe the models."""
    found: dict[int, Any] = {}
    waiting = [value]
    while waiting:
        cls: type = type(part := waiting.pop())
        if cls in _SCALARS or id(part) in found:
            continue
        found[id(part)] = part
        if isinstance(part, dict):
            waiting += dict.values(part)
        elif isinstance(part, list | tuple):
            waiting += part
        elif (names := json_names(cls)) is not None:
            edit_context.observe_model(cls)
            waiting += [getattr(part, attribute) for attribute in names]
        else:
            waiting.append(as_mapping(part))  # The dict inside a wrapper.
    return found


def _members(container: dict[Any, Any] | list[Any]) -> object:
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)


def _is_empty_or_scalar(value: object, fields: Mapping[str, Any] | None) -> bool:
    if fields is None:
        return not (isinstance(value, list) and value)
    return not fields if isinstance(value, Mapping) else all(v is None for v in fields.values())
