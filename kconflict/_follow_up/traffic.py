"""Sort each request that passes a seam, and apply it to the records and to the table."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from kconflict._address import Address, address_in, selection, server_of
from kconflict._clients.seams import IN_REF, SeenRequest
from kconflict._follow_up import lists, refusals
from kconflict._follow_up.edits import Edit
from kconflict._follow_up.table import TABLE
from kconflict._streaks import end_streaks

_WRITES = ("POST", "PUT", "PATCH", "DELETE")


def saw(request: SeenRequest, sent: int) -> None:
    """Pass a request on as a 409, a NotFound, a deletion, a write or a read. Ignore the rest."""
    method, url, query, body, code, *_ = request
    if not (200 <= code < 300 or code == 404 or (code == 409 and method in _WRITES)):
        return
    if method in _WRITES and code != 404 and (method != "DELETE" or code == 409) and IN_REF.get():
        return  # A ref retries by itself, and is judged by the object that it ends with.
    url, _, in_url = url.partition("?")
    if (address := address_in(url)) is None:
        return
    parameters = dict(query or ()) | dict(parse_qsl(in_url) if in_url else ())
    if is_create := method == "POST" and not address.name:
        metadata = (body := _parsed(body) or {}).get("metadata") or {}
        address = address._replace(name=metadata.get("name") or metadata.get("generateName", ""))
    options = (_parsed(body) or {}) if method == "DELETE" else {}
    if method in _WRITES and code < 300 and (parameters.get("dryRun") or options.get("dryRun")):
        return

    def edit() -> Edit:
        return Edit(address, method, None if method == "DELETE" else _parsed(body))

    if not address.name or address.plural == "watch":
        _saw_collection(request, address, parameters)
    elif code == 409:
        TABLE.refused(refusals.note_refusal(address, request, edit(), is_create=is_create))
    elif code == 404:
        _saw_404(request, address)
    elif method == "DELETE" and not address.subresource:
        _gone(address, deleted=True)
    elif method in _WRITES:
        _wrote(address, sent, edit)
    else:
        refusals.note_read(address)


def ref_wrote(address: Address, began: int, stored: object) -> None:
    """Note that an `ObjectRef` call has ended with the object `stored`, written or not."""
    address = address._replace(server=server_of(address.server))
    with suppress(Exception):  # Never fail a write that has succeeded.
        _wrote(address, began, lambda: Edit(address, "PUT", stored))


def _wrote(address: Address, sent: int, edit: Callable[[], Edit]) -> None:
    end_streaks(address)
    refusals.note_write(address, sent, edit)
    TABLE.wrote(address)


def _gone(address: Address, *, deleted: bool) -> None:
    refusals.note_gone(address, deleted=deleted)
    for ended in TABLE.gone(address, deleted=deleted) + [address] * deleted:
        end_streaks(ended)


def _saw_404(request: SeenRequest, address: Address) -> None:
    """Tell the table that the object is gone, if the 404 is the API server's own NotFound."""
    if request.method == "POST":  # A create's 404 means that the namespace is missing.
        return
    # A path that is not served gets plain text, and a proxy with no server behind it a web page.
    if request.headers and request.headers.get("Content-Type", "").startswith("application/"):
        _gone(address, deleted=False)
    elif request.method not in _WRITES:
        refusals.note_read(address)


def _saw_collection(request: SeenRequest, address: Address, parameters: dict[str, Any]) -> None:
    """Note a list, a watch or the deletion of a collection."""
    is_watch = str(parameters.get("watch") or "0").lower() not in ("0", "false")
    if address.plural == "watch":  # The older form, as in /api/v1/watch/namespaces/x/pods.
        url = "/".join(request.url.partition("?")[0].split("/watch/", 1))
        address, is_watch = address_in(url) or address, True
    selected, is_whole = selection(address, parameters)
    is_list = request.method == "GET" and not is_watch
    if parameters.get("continue"):  # A later page belongs to the same list.
        return
    if is_list and selected.name:  # A list of one name is a read of that object.
        if request.code == 404 and is_whole:
            _saw_404(request, selected)
        refusals.note_read(selected)
        if not selected.namespace:  # The object may be in any namespace.
            lists.note_list(selected)
    elif request.code >= 300:
        return
    elif is_list:
        lists.note_list(selected)
    elif request.method == "GET":
        lists.note_watch(selected, request.stream)
    elif request.method == "DELETE" and is_whole and not parameters.get("limit"):
        lists.note_emptied(selected)


def _parsed(body: object) -> Any:
    """Return a request's body as JSON. It is None if it is text in another format."""
    try:
        return json.loads(body) if isinstance(body, str | bytes) else body
    except ValueError:
        return None
