"""Do the part of the namespace controller, which does not run here, for `delete`."""

from collections.abc import Iterator

from kconflict._address import Address
from kconflict.testing._activity import holds_within
from kconflict.testing._http import Backdoor
from kconflict.testing._manifests import discover

_EMPTIES_WITHIN = 10


def contents_of(backdoor: Backdoor, namespace: str) -> Iterator[Address]:
    """Yield the address of every object in a namespace."""
    groups = backdoor.ask("GET", "/apis")[1]["groups"]
    for api_version in ("v1", *(group["preferredVersion"]["groupVersion"] for group in groups)):
        group, _, version = api_version.rpartition("/")
        for served in discover(backdoor, api_version):
            if served["namespaced"] and {"list", "delete"} <= set(served["verbs"]):
                at = Address("", group, version, served["name"], namespace, "")
                for item in backdoor.ask("GET", at.collection_path)[1].get("items") or ():
                    yield at._replace(name=item["metadata"]["name"])


def finalize(backdoor: Backdoor, at: Address) -> None:
    """Let a deleted Namespace go once it is empty. A finalizer on an object in it keeps it."""

    def is_empty() -> bool:  # Events go on being posted, and nothing waits for them.
        return all(one.plural == "events" for one in contents_of(backdoor, at.name))

    if holds_within(_EMPTIES_WITHIN, is_empty):
        namespace = backdoor.ask("GET", at.path())[1]
        namespace.get("metadata", {}).pop("resourceVersion", None)
        backdoor.ask("PUT", at.path("finalize"), namespace | {"spec": {"finalizers": []}})
