"""Write a kubeconfig that every client accepts."""

import json
from pathlib import Path


def write_kubeconfig(path: str | Path, server: str, token: str, ca: Path | None = None) -> str:
    """Returns the path as a string, as the official client takes no `Path`."""
    cluster = {"server": server, **({"certificate-authority": str(ca)} if ca else {})}
    context = {"cluster": "local", "user": "local", "namespace": "default"}
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "local",
        "clusters": [{"name": "local", "cluster": cluster}],
        "users": [{"name": "local", "user": {"token": token}}],
        "contexts": [{"name": "local", "context": context}],
    }
    Path(path).touch(0o600)
    Path(path).write_text(json.dumps(kubeconfig))
    return str(path)
