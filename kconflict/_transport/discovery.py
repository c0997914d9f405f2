"""Ask the server for a kind's plural, or the reverse."""

from collections.abc import Callable

from kconflict._address import Address, api_path
from kconflict._errors import BadEdit
from kconflict._json.encode import Json
from kconflict._transport.answers import Meaning
from kconflict._transport.patience import Patience

_MAX_CACHED = 1000

# The resources of each server and API version.
_cache: dict[tuple[str, str], list[Json]] = {}


async def locate(
    requests: Patience, api_version: str, kind: str, namespace: str | None, name: str
) -> Address:
    found = await _find(requests, api_version, lambda r: r["kind"] == kind and "/" not in r["name"])
    if found is None:
        raise BadEdit(
            f"The server has no kind {kind} in {api_version}. Check the spelling of both, and "
            "that its CRD is installed."
        )
    if found["namespaced"] and not namespace:
        raise BadEdit(f'{kind} is namespaced, but "{name}" has no metadata.namespace. Set it.')
    group, _, version = api_version.rpartition("/")
    scope = namespace if found["namespaced"] else None
    return Address(
        requests.adapter.server, group, version, found["name"], scope, name, kind=kind
    ).checked()


async def kind_of(requests: Patience, address: Address) -> str | None:
    found = await _find(requests, address.api_version, lambda r: r["name"] == address.plural)
    return found["kind"] if found else None


async def lacks_status(requests: Patience, address: Address) -> bool:
    """Whether a custom resource has no status subresource. It may have changed, so this asks."""
    await _fetch(requests, address.api_version)
    return is_known_to_lack_status(address)


def is_known_to_lack_status(address: Address) -> bool:
    names = {resource["name"] for resource in _cache.get((address.server, address.api_version), ())}
    is_whole_custom = not (address.is_built_in or address.subresource)
    return is_whole_custom and address.plural in names and f"{address.plural}/status" not in names


def forget(address: Address) -> None:
    _cache.pop((address.server, address.api_version), None)


async def _find(
    requests: Patience, api_version: str, matches: Callable[[Json], bool]
) -> Json | None:
    cached = _cache.get((requests.adapter.server, api_version), [])
    # A miss asks again, as CRDs arrive late.
    return next(filter(matches, cached), None) or next(
        filter(matches, await _fetch(requests, api_version)), None
    )


async def _fetch(requests: Patience, api_version: str) -> list[Json]:
    done = await requests.read(None, api_path(api_version))
    if done.meaning is not Meaning.DONE and done.reply.status != 404:
        raise done.error()
    if len(_cache) >= _MAX_CACHED:
        _cache.clear()
    resources: list[Json] = done.body.get("resources") or []
    _cache[requests.adapter.server, api_version] = resources
    return resources
