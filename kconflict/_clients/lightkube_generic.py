"""Keep `obj.metadata` and `obj["metadata"]` in step, in one of lightkube's generic resources.

Such a resource is a dict, whose `metadata` property returns a new ObjectMeta each time. Users edit
both, so the edits are carried from the one to the other.
"""

import copy
import functools
from typing import Any, NoReturn, Self

from kconflict._clients.base import EditContext
from kconflict._clients.edit_context import MAPS, OBSERVER, not_stored

# A larger map is not copied at each look at the metadata, which would make a loop over it
# quadratic. The price is that replacing it after an edit counts as editing it in two ways.
_SMALL_MAP = 1000


class GenericEditContext(EditContext):
    """Makes a generic resource an instance of a subclass that keeps its ObjectMeta."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._class: type = type(given)

    def __enter__(self) -> Self:
        self._given.__class__ = _keeping_views(self._class)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._given.__class__ = self._class

    def collect_edits(self, edited: Any) -> None:
        for item in (self._given, edited):
            for view in getattr(item, "_metadata_views", ()):
                view.sync()
                for name, value, then in view.replaced:
                    if _snapshot(value) != then:
                        _refuse_both(name)


class _MetadataView:
    """An ObjectMeta that was handed out, and the dict that it was made from.

    The two share their labels and annotations, so an edit in those needs no carrying over.
    """

    def __init__(self, model: Any, source: dict[str, Any]) -> None:
        self.model, self.source = model, source
        # What an edit of the dict has put out of the model, with its contents before that.
        self.replaced: list[tuple[str, Any, Any]] = []
        for name in MAPS:
            setattr(model, name, source.get(name))
        self._agreed = {name: self._states(name) for name in _field_names(model)}
        self._maps = {name: copy.copy(source.get(name)) for name in MAPS}

    def sync(self) -> None:
        """Copy each field that was edited on one side to the other."""
        # Before lightkube 1.0, a model takes any attribute.
        for name in getattr(self.model, "__dict__", ()):
            if name[0] != "_" and name not in self._agreed:
                raise not_stored(type(self.model), name, "Check its spelling")
        for name, then in self._agreed.items():
            if is_edited := (now := self._states(name)) != then:
                if now[0] == then[0]:
                    self._to_model(name, self._maps.get(name, then[0]))
                else:
                    self._to_source(name, is_edited_too=now[1] != then[1])
                self._agreed[name] = self._states(name)
            if name in MAPS and (is_edited or len(self.source.get(name) or ()) <= _SMALL_MAP):
                self._maps[name] = copy.copy(self.source.get(name))

    def _to_model(self, name: str, then: object) -> None:
        self.replaced.append((name, getattr(self.model, name), then))
        value = self.source.get(name)
        if name not in MAPS:
            value = getattr(self.model.from_dict({name: value}), name)
        setattr(self.model, name, value)

    def _to_source(self, name: str, *, is_edited_too: bool) -> None:
        value = getattr(self.model, name)
        if name not in MAPS:
            value = type(self.model)(**{name: value}).to_dict().get(name)
        if is_edited_too and value != self.source.get(name):
            _refuse_both(name)
        self.source[name] = value
        if value is None:
            del self.source[name]

    def _states(self, name: str) -> list[Any]:
        """Return a value for the model's field, and one for the dict's, that changes with it."""
        sides = getattr(self.model, name), self.source.get(name)
        return [(id(side), side) if name in MAPS else _snapshot(side) for side in sides]


def _snapshot(value: Any, depth: int = 3) -> Any:
    """Copy the first levels of `value`. Below those, a model has the dict's own `fieldsV1`."""
    if depth and (names := _field_names(value)):
        value = {name: getattr(value, name) for name in names}
    if depth and isinstance(value, dict):
        return {key: _snapshot(item, depth - 1) for key, item in value.items()}
    return [_snapshot(one, depth - 1) for one in value] if depth and type(value) is list else value


def _field_names(model: object) -> Any:
    return getattr(model, "__struct_fields__", None) or getattr(model, "__dataclass_fields__", ())


def _refuse_both(name: str) -> NoReturn:
    raise TypeError(
        f'mutate edited both obj["metadata"]["{name}"] and an earlier copy of it from '
        "obj.metadata, so one edit would be lost. Use one of the two. Nothing was written."
    )


@functools.cache
def _keeping_views(resource: Any) -> type:
    """Return a subclass of `resource` that keeps its ObjectMeta in step with its dict."""

    def view_of(self: Any, source: object) -> Any:
        views = reversed(vars(self).get("_metadata_views", ()))
        return next((view for view in views if view.source is source), None)

    def synced(self: Any, key: object, value: object) -> Any:
        if key == "metadata" and (view := view_of(self, value)):
            view.sync()
        return value

    def metadata(self: Any) -> Any:
        if not isinstance(source := self.get("metadata"), dict):
            return source  # The user has put an ObjectMeta there.
        if (view := view_of(self, source)) is None:
            view = _MetadataView(resource.metadata.fget(self), source)
            vars(self).setdefault("_metadata_views", []).append(view)
            if (observer := OBSERVER.get()) is not None:
                observer.note_part(view.model)
        return view.model

    members = {
        "__getitem__": lambda self, key: synced(self, key, resource.__getitem__(self, key)),
        "get": lambda self, key, default=None: synced(self, key, resource.get(self, key, default)),
        "metadata": property(metadata),
    }
    return type(resource.__name__, (resource,), members | {"__module__": resource.__module__})
