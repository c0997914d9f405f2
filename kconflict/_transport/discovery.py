"""Ask the server for a kind's plural, or the reverse."""

from collections.abc import Callable

from kconflict._address import Address, api_path
from kconflict._concurrency import BoundedMap
from kconflict._errors import BadEdit
from kconflict._json.encode import Json
from kconflict._transport.answers import Meaning
from kconflict._transport.requester import Requester

# The list of resources, by server and API version.
_cache = BoundedMap[tuple[str, str], list[Json]](1000)


async def with_plural(requester: Requester, address: Address) -> Address:
    """Add the plural to an address that has only a kind, and check its namespace."""
    kind, api_version = address.kind, address.api_version
    found = await _find(requester, address, lambda r: r["kind"] == kind and "/" not in r["name"])
    if found is None:
        raise BadEdit(f"The server has no kind {kind} in {api_version}. {_advice(address)}")
    if found["namespaced"] and not address.namespace:
        raise BadEdit(
            f'{kind} is namespaced, but "{address.name}" has no metadata.namespace. Set it, or '
            "pass namespace= to of()."
        )
    namespace = address.namespace if found["namespaced"] else None
    return address._replace(plural=found["name"], namespace=namespace).checked()


def _advice(address: Address) -> str:
    """Say what to do about a kind that the server does not list."""
    if not address.is_built_in:
        return "Check the spelling of both, and that its CRD is installed."
    if address.kind == "Scale":
        return (
            "A Scale is a subresource, and does not say of which kind. Make the ref from the call "
            'that reads it, as in ObjectRef(apps.read_namespaced_deployment_scale, "web", '
            '"default").'
        )
    return "Check the spelling of both, and that this release of Kubernetes stores such objects."


async def kind_of(requester: Requester, address: Address) -> str | None:
    found = await _find(requester, address, lambda r: r["name"] == address.plural)
    return found["kind"] if found else None


async def lacks_status(requester: Requester, address: Address) -> bool:
    """Return whether a custom resource has no /status. Always ask, as its CRD may have changed."""
    await _fetch(requester, address)
    return is_known_to_lack_status(address)


def is_known_to_lack_status(address: Address) -> bool:
    names = {resource["name"] for resource in _cache.get((address.server, address.api_version), ())}
    is_whole_custom = not (address.is_built_in or address.subresource)
    return is_whole_custom and address.plural in names and f"{address.plural}/status" not in names


def forget(address: Address) -> None:
    _cache.pop((address.server, address.api_version), None)


async def _find(
    requester: Requester, address: Address, matches: Callable[[Json], bool]
) -> Json | None:
    cached = _cache.get((address.server, address.api_version), [])
    # Ask the server again after a miss, as a CRD may have been installed since.
    found = [*filter(matches, cached)] or [*filter(matches, await _fetch(requester, address))]
    # If two resources share a kind, prefer the readable one. OpenShift's processedtemplates can
    # only be created.
    return max(found, key=lambda resource: "get" in (resource.get("verbs") or ()), default=None)


async def _fetch(requester: Requester, address: Address) -> list[Json]:
    done = await requester.read(None, api_path(address.api_version))
    if done.meaning is not Meaning.DONE and done.reply.status != 404:
        raise done.error()
    resources: list[Json] = done.body.get("resources") or []
    _cache.put((address.server, address.api_version), resources)
    return resources
