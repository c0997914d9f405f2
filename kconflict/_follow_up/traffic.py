"""Sort each request that passes a seam, and tell the follow-up's table what it was."""

import json
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl

from kconflict._address import Address
from kconflict._clients.seams import SeenRequest
from kconflict._follow_up import lists, refusals
from kconflict._follow_up.table import TABLE

# The `DowngradePolicy`s with the follow-up on. While there are none, the wrappers do nothing.
WATCHERS: weakref.WeakSet[Any] = weakref.WeakSet()
_WRITES = ("POST", "PUT", "PATCH", "DELETE")


def look(describe: Callable[[], SeenRequest]) -> None:
    """Examine one finished request. Every client's wrapper calls this, and it never raises.

    `describe` is called only while some policy has the follow-up on.
    """
    if WATCHERS:
        try:
            _saw(describe())
        except Exception:  # Never fail the user's request. At worst, a retry goes unseen.
            return


def _saw(request: SeenRequest) -> None:
    """Pass a request on as a 409, a NotFound, a deletion, a write or a read. Ignore the rest."""
    method, url, query, body, code, headers, _ = request
    if not (200 <= code < 300 or code == 404 or (code == 409 and method in _WRITES)):
        return
    url, _, in_url = url.partition("?")
    if (address := refusals.address_in(url)) is None:
        return
    parameters = dict(query or ()) | dict(parse_qsl(in_url) if in_url else ())
    is_create = method == "POST" and not address.name
    if is_create:
        metadata = _json(body).get("metadata") or {}
        address = address._replace(name=metadata.get("name") or metadata.get("generateName", ""))
    if method in _WRITES and code < 300 and _is_dry_run(request, parameters):
        return
    if not address.name or address.plural == "watch":
        _saw_collection(request, address, parameters)
    elif code == 409:
        TABLE.refused(address, headers, is_create=is_create)
    elif code == 404:
        _saw_404(request, address)
    elif method == "DELETE" and not address.subresource:
        TABLE.gone(address, deleted=True)
    elif method in _WRITES:
        TABLE.wrote(address)
    else:
        TABLE.read(address)


def _is_dry_run(request: SeenRequest, parameters: dict[str, Any]) -> bool:
    in_body = request.method == "DELETE" and _json(request.body).get("dryRun")
    return bool(parameters.get("dryRun") or in_body)


def _saw_404(request: SeenRequest, address: Address) -> None:
    """Tell the table that the object is gone, if the 404 is the API server's own NotFound."""
    if request.method == "POST":  # A create's 404 means that the namespace is missing.
        return
    # A path that is not served gets plain text, and a proxy with no server behind it a web page.
    if request.headers and request.headers.get("Content-Type", "").startswith("application/"):
        TABLE.gone(address, deleted=False)
    elif request.method not in _WRITES:
        TABLE.read(address)


def _saw_collection(request: SeenRequest, address: Address, parameters: dict[str, Any]) -> None:
    """Note a list, a watch or the deletion of a collection."""
    is_watch = str(parameters.get("watch") or "0").lower() not in ("0", "false")
    if address.plural == "watch":  # The older form, as in /api/v1/watch/namespaces/x/pods.
        url = "/".join(request.url.partition("?")[0].split("/watch/", 1))
        address, is_watch = refusals.address_in(url) or address, True
    selected, is_whole = lists.selection(address, parameters)
    is_list = request.method == "GET" and not is_watch
    if parameters.get("continue"):  # A later page belongs to the same list.
        return
    if is_list and selected.name:  # A list of one name is a read of that object.
        if request.code == 404 and is_whole:
            _saw_404(request, selected)
        TABLE.read(selected)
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


def _json(body: Any) -> dict[str, Any]:
    """Return a request's body as a dict, which is empty if the body is no JSON object."""
    body = json.loads(body) if body and isinstance(body, str | bytes) else body
    return body if isinstance(body, dict) else {}
