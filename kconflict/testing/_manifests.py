"""Read manifests, and write or delete their objects, for `load` and `delete`."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kconflict._address import Address, api_path, usual_plural
from kconflict._json.encode import Json, to_json
from kconflict._json.server_fields import without_server_fields
from kconflict.testing._documents import documents_in
from kconflict.testing._http import Backdoor, blamed_fields
from kconflict.testing._patches import merge

Manifest = Mapping[str, Any] | str | os.PathLike[str]

_CRD = "CustomResourceDefinition"
_STRICT = "?fieldValidation=Strict"  # As kubectl asks, so that a misspelt field is refused.
_SUFFIXES = (".yaml", ".yml", ".json")


def read(sources: Iterable[Manifest], call: str) -> list[Json]:
    """Return every object in the sources, with those that others depend on first."""
    objects = [item for source in sources for item in _objects_in(source, call)]
    if not objects:
        raise ValueError(f"{call} needs a manifest: a dict, a YAML file or a folder of them.")
    return sorted(objects, key=lambda item: item["kind"] not in (_CRD, "Namespace"))


def _objects_in(source: object, call: str) -> list[Json]:
    if isinstance(source, Mapping):
        return list(_checked(to_json(source), "A dict"))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"{call} takes dicts, YAML files and folders, not {type(source).__name__}. "
            f"To pass a list, write {call}(*manifests)."
        )
    if "\n" in str(source):
        raise ValueError(
            f"{call} takes the path of a YAML file. For text, use yaml.safe_load first."
        )
    path = Path(source).absolute()
    files = sorted(p for p in path.iterdir() if p.suffix in _SUFFIXES) if path.is_dir() else [path]
    objects: list[Json] = []
    for file in files:
        for document in documents_in(file):
            objects += _checked(document, f"A document in {file}")
    if not objects:
        raise ValueError(f"{path} holds no manifest.")
    return objects


def _checked(document: Any, source: str) -> Iterator[Json]:
    head = document if isinstance(document, dict) else {}
    if not all(isinstance(head.get(key), str) for key in ("apiVersion", "kind")):
        raise ValueError(f"{source} is no manifest: it needs an apiVersion and a kind.")
    if document["kind"].endswith("List") and "items" in document:
        # As in the server's own answers, the items of a ConfigMapList need not say what they are.
        kind = document["kind"].removesuffix("List")
        implied = {"apiVersion": document["apiVersion"], "kind": kind} if kind else {}
        for item in document["items"] or ():
            yield from _checked(implied | item if isinstance(item, dict) else item, source)
        return
    given = document.get("metadata")
    name = isinstance(given, dict) and (given.get("name") or given.get("generateName"))
    if not isinstance(name, str):
        raise ValueError(f"{source} is no manifest: it needs a metadata.name.")
    yield {**document, "metadata": without_server_fields(given)}


def locate(backdoor: Backdoor, item: Json, *, serves_any_kind: bool) -> Address:
    """Return a manifest's address, whose name is empty if the server is to generate one."""
    kind, api_version, metadata = item["kind"], item["apiVersion"], item["metadata"]
    served = [one for one in discover(backdoor, api_version) if one["kind"] == kind]
    if not served and not serves_any_kind:
        raise ValueError(
            f"The server has no {kind} in {api_version}. Load its CRD first, or check the spelling."
        )
    entry: Json = served[0] if served else {"name": usual_plural(kind), "namespaced": True}
    namespace = (metadata.get("namespace") or "default") if entry["namespaced"] else None
    group, _, version = api_version.rpartition("/")
    return Address("", group, version, entry["name"], namespace, metadata.get("name") or "")


def discover(backdoor: Backdoor, api_version: str) -> list[Json]:
    """Return the resources of an API version, without their subresources."""
    listed = backdoor.ask("GET", api_path(api_version))[1].get("resources", ())
    return [one for one in listed if "/" not in one["name"]]


def put(backdoor: Backdoor, at: Address, item: Json) -> Json:
    """Merge a manifest into its object or create the object, and return it as stored."""
    item = copy.deepcopy(item)
    if at.namespace is None:
        item["metadata"].pop("namespace", None)
    if item["kind"] == _CRD:
        item.pop("status", None)  # Generators leave an empty one, and it is the server's to fill.
    code, answer = backdoor.ask("PATCH", at.path() + _STRICT, item) if at.name else (404, {})
    if code == 404:
        code, answer = backdoor.ask("POST", at.collection_path + _STRICT, merge({}, item))
    if code < 300 and item.get("status") and answer.get("status") != item["status"]:
        at = at._replace(name=answer["metadata"]["name"])
        # A 404 says that there is no such subresource, so the status went in with the rest.
        reply = backdoor.ask("PATCH", at.path("status") + _STRICT, {"status": item["status"]})
        code, answer = (code, answer) if reply[0] == 404 else reply
    if code == 404 and answer.get("details", {}).get("kind") == "namespaces":
        raise ValueError(f"The namespace of {at} does not exist. Load it first.")
    if code >= 300:
        raise ValueError(f"The server refused {at} with {code}.{blamed_fields(answer)}")
    return answer


def delete(backdoor: Backdoor, at: Address) -> None:
    """Ask for an object's deletion, as kubectl does. Its finalizers may keep it for a while."""
    code, answer = backdoor.ask("DELETE", at.path(), {"propagationPolicy": "Background"})
    if code >= 300 and code != 404:  # The program may have deleted it meanwhile.
        raise ValueError(f"The server refused to delete {at} with {code}.{blamed_fields(answer)}")
