"""Ask the server for a kind's plural, or the reverse."""

from collections.abc import Callable

from kconflict._address import Target, api_path
from kconflict._errors import BadEdit
from kconflict._json.encode import Json
from kconflict._transport.answers import Meaning
from kconflict._transport.patience import Patience

_MAX_CACHED = 1000

# The resources of each server and API version.
_cache: dict[tuple[str, str], list[Json]] = {}


async def locate(
    requests: Patience, api_version: str, kind: str, namespace: str | None, name: str
) -> Target:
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
    return Target(requests.adapter.server, group, version, found["name"], scope, name, kind=kind)


async def kind_of(requests: Patience, target: Target) -> str | None:
    found = await _find(requests, target.api_version, lambda r: r["name"] == target.plural)
    return found["kind"] if found else None


async def lacks_status(requests: Patience, target: Target) -> bool:
    """Whether a custom resource has no status subresource. It may have changed, so this asks."""
    await _fetch(requests, target.api_version)
    return is_known_to_lack_status(target)


def is_known_to_lack_status(target: Target) -> bool:
    names = {resource["name"] for resource in _cache.get((target.server, target.api_version), ())}
    is_whole_custom = not (target.is_built_in or target.subresource)
    return is_whole_custom and target.plural in names and f"{target.plural}/status" not in names


def forget(target: Target) -> None:
    _cache.pop((target.server, target.api_version), None)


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
