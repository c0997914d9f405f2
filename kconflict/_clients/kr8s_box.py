"""The Box in which a kr8s object keeps its contents while `mutate` has it."""

from typing import Any

import box

from kconflict._clients.edit_context import MAPS, report_copy


class EditedBox(box.Box):
    """A Box that reports each value that it copies, and adds missing labels and annotations.

    Where `labels` is missing, kr8s would hand out an empty Box that belongs to nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Box and BoxList convert every nested dict with `box_class`, so each one passes here.
        kwargs["box_class"] = EditedBox
        super().__init__(*args, **kwargs)
        for original in args:
            report_copy(original, self)

    def __getitem__(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        if key in MAPS and key not in self and self._box_config["box_namespace"] == ("metadata",):
            self[key] = {}
        return super().__getitem__(key, *args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)  # type: ignore[no-untyped-call]
        if isinstance(value, list):
            report_copy(value, self[key])

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]
