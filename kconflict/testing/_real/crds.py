"""Wait for a real server to catch up with a CRD that was written or removed."""

from collections.abc import Callable

from kconflict._address import Address
from kconflict.testing._activity import holds_within
from kconflict.testing._http import Backdoor
from kconflict.testing._manifests import discover

_WITHIN = 60
_GOES_WITHIN = 10
_LONG_AGO = "2000-01-01T00:00:00Z"


def wait_until_served(backdoor: Backdoor, name: str) -> None:
    """Wait until each version of a CRD is in discovery, where clients and kopf look for it."""
    path = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}"
    _wait_for(lambda: _is_served(backdoor, path), f'The CRD "{name}" was not served')


def wait_until_gone(backdoor: Backdoor, name: str) -> None:
    plural, _, group = name.partition(".")

    def is_gone() -> bool:
        served = [discover(backdoor, version) for version in _listed_versions(backdoor, group)]
        # A version with no resource left is about to leave the list of groups.
        return all(served) and all(one["name"] != plural for each in served for one in each)

    _wait_for(is_gone, f'The CRD "{name}" was not removed')


def wait_for_deletion(backdoor: Backdoor, at: Address) -> None:
    """Wait for a deleted CRD to go. It stays for as long as one of its objects has a finalizer."""
    if holds_within(_GOES_WITHIN, lambda: backdoor.ask("GET", at.path())[0] == 404):
        wait_until_gone(backdoor, at.name)


def _wait_for(condition: Callable[[], bool], failure: str) -> None:
    if not holds_within(_WITHIN, condition):
        raise TimeoutError(f"{failure} within {_WITHIN} s.")


def _is_served(backdoor: Backdoor, path: str) -> bool:
    crd = backdoor.ask("GET", path)[1]
    spec = crd["spec"]
    conditions = {one["type"]: one for one in crd["status"].get("conditions") or ()}
    if (names := conditions.get("NamesAccepted", {})).get("status") == "False":
        raise ValueError(
            f'The CRD "{crd["metadata"]["name"]}" has a name that another one of its group has '
            f"taken ({names.get('reason')})."
        )
    if (established := conditions.get("Established", {})).get("status") != "True":
        return False
    if established["lastTransitionTime"] != _LONG_AGO:
        # For a CRD's first 5 s the server holds each create for 2 s, for the sake of its peers.
        established["lastTransitionTime"] = _LONG_AGO
        backdoor.ask("PUT", f"{path}/status", crd)
        return False
    listed, plural = _listed_versions(backdoor, spec["group"]), spec["names"]["plural"]
    return all(
        api_version in listed
        and any(one["name"] == plural for one in discover(backdoor, api_version))
        for api_version in (f"{spec['group']}/{v['name']}" for v in spec["versions"] if v["served"])
    )


def _listed_versions(backdoor: Backdoor, group: str) -> list[str]:
    groups = backdoor.ask("GET", "/apis")[1]["groups"]
    return [v["groupVersion"] for one in groups if one["name"] == group for v in one["versions"]]
