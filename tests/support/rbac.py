"""Tight rights for the user `nobody`."""

from tests.support.helpers import eventually
from tests.support.rest import Rest


def let_nobody_edit(widget, rest, plane):
    """Get and patch on the widgets of its namespace, but not on their subresources."""
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{widget.namespace}"
    rule = {"apiGroups": ["example.com"], "resources": ["widgets"], "verbs": ["get", "patch"]}
    rest.create(f"{rbac}/roles", {"metadata": {"name": "edit"}, "rules": [rule]})
    binding = {
        "roleRef": {"kind": "Role", "name": "edit"},
        "subjects": [{"kind": "User", "name": "nobody"}],
    }
    rest.create(f"{rbac}/rolebindings", {"metadata": {"name": "edit"}, **binding})
    eventually(lambda: Rest(plane.url, plane.token_nobody, plane.ca).exists(widget.path))
