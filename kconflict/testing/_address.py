"""What a request's path names."""

import re
from urllib.parse import quote

from kconflict._address import UrlParts, api_path
from kconflict.testing._kinds import BY_PLURAL

_BUILT_IN_GROUPS = re.compile(r"[^.]*|(?!gateway\.)[\w.]+\.k8s\.io")


class Address(UrlParts):
    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.group, self.plural, self.namespace, self.name

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def object_path(self) -> str:
        """Without the subresource."""
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        return quote(f"{api_path(self.api_version)}{scope}/{self.plural}/{self.name}")

    @property
    def is_built_in(self) -> bool:
        return _BUILT_IN_GROUPS.fullmatch(self.group) is not None

    @property
    def kind(self) -> str | None:
        """Typed clients leave it out of a create, as the real server knows it from the path."""
        known = BY_PLURAL.get(self.plural) if self.is_built_in else None
        return known.kind if known else None

    def qualified(self, word: str) -> str:
        return f"{word}.{self.group}" if self.group else word
