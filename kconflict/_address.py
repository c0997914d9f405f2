"""Which object a URL or a read call names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from kconflict import _checks

# The subresources that can be patched, and the paths that each of them applies.
SUBRESOURCES = {
    "status": r"/status\b",
    "scale": r"/spec\b",
    "ephemeralcontainers": r"/spec/ephemeralContainers\b",
    "resize": r"/spec/(\w*[cC]ontainers/\d+/)?(resources|resizePolicy)\b",
    "approval": r"/status\b",
}
_PATH = re.compile(
    r"/(?:api|apis/(?P<group>[^/]+))/(?P<version>[^/]+)"
    # The lookahead keeps /namespaces/x/status a Namespace's own subresource.
    r"(?:/namespaces/(?P<namespace>[^/]+)(?=/(?!status$|finalize$).))?"
    r"/(?P<plural>[^/]+)(?:/(?P<name>[^/]+))?(?:/(?P<subresource>.+))?/?"
)
# Not a pattern: some custom resources, such as Gateway, have a group under k8s.io too.
_K8S_IO_GROUPS = (
    "admissionregistration apiextensions apiregistration certificates coordination discovery "
    "events flowcontrol.apiserver networking node rbac.authorization resource scheduling storage "
    "storagemigration"
)
_BUILT_IN_GROUPS = {f"{group}.k8s.io" for group in _K8S_IO_GROUPS.split()}


class UrlParts(NamedTuple):
    """What a request's path names. A part that it lacks is empty."""

    group: str
    version: str
    namespace: str
    plural: str
    name: str
    subresource: str

    @classmethod
    def parse(cls, path: str) -> Self | None:
        match = _PATH.fullmatch(path)
        return cls(*map(unquote, match.groups(""))) if match else None


@dataclass(frozen=True, slots=True)
class Target:
    server: str
    group: str
    version: str
    plural: str
    namespace: str | None
    name: str
    subresource: str = ""
    kind: str | None = None  # Where the client knows it.

    def __post_init__(self) -> None:
        _checks.text("The object's name", self.name)
        if self.namespace is not None:
            _checks.text("The object's namespace", self.namespace)
        if self.name in (".", "..") or "/" in self.name:
            raise ValueError("That is no object's name. Pass the namespace as its own argument.")
        if self.subresource and self.subresource not in SUBRESOURCES:
            raise TypeError(
                f"/{self.subresource} cannot be patched. Pass the call that reads the object."
            )

    @classmethod
    def from_template(
        cls, server: str, template: str, values: Mapping[str, Any], kind: str | None
    ) -> "Target":
        """From an OpenAPI path such as `/api/v1/namespaces/{namespace}/pods/{name}/status`."""
        head, named, subresource = template.partition("/{name}")
        if not named:
            raise TypeError("That call does not read one object. Pass a read_... or get_... call.")
        steps = [values[s[1:-1]] if s.startswith("{") else unquote(s) for s in head.split("/")[1:]]
        group, version = ("", steps[1]) if steps[0] == "api" else steps[1:3]
        namespace = values["namespace"] if "{namespace}" in head else None
        name = values["name"]
        return cls(server, group, version, steps[-1], namespace, name, subresource[1:], kind)

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def resource(self) -> str:
        """As a Status names it."""
        return f"{self.plural}.{self.group}" if self.group else self.plural

    @property
    def is_built_in(self) -> bool:
        return "." not in self.group or self.group in _BUILT_IN_GROUPS

    @property
    def identity(self) -> tuple[str | None, ...]:
        """The same for every API version and subresource of one object."""
        return self.server.rstrip("/"), self.resource, self.namespace, self.name

    @property
    def collection_path(self) -> str:
        scope = f"/namespaces/{quote(self.namespace, safe='')}" if self.namespace else ""
        return f"{api_path(self.api_version)}{scope}/{self.plural}"

    def path(self, subresource: str = "") -> str:
        return f"{self.collection_path}/{quote(self.name, safe='')}/{subresource}".rstrip("/")

    def __str__(self) -> str:
        name = f"{self.namespace}/{self.name}" if self.namespace else self.name
        return f'{self.resource} "{name}"'


def api_path(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}"


def usual_plural(kind: str) -> str:
    """Right for every built-in kind. A CRD may choose another."""
    stem = re.sub(r"(?<![aeiou])y$", "ie", re.sub(r"(ss|x|ch)$", r"\1e", kind.lower()))
    return f"{stem.removesuffix('s')}s"
