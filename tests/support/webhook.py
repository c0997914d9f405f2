"""A mutating admission webhook for the objects of one namespace, on loopback."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.helpers import eventually, free_port
from tests.support.objects import CONFIG_MAP

WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


@contextmanager
def webhook(plane, rest, namespace, denial=None):
    """`denial(object)` gives the Status to deny it with, if any. Without it, the hook is down."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            status = {"code": 400} if request["name"] == "probe" else denial(request["object"])
            response = {"uid": request["uid"], "allowed": not status, "status": status}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(review | {"response": response}).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plane.ca, plane.folder / "apiserver.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hook = {
            "name": "policy.example.com",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "rules": [
                {
                    "apiGroups": ["*"],
                    "apiVersions": ["*"],
                    "operations": ["CREATE", "UPDATE"],
                    "resources": ["*"],
                    "scope": "Namespaced",
                }
            ],
            "clientConfig": {
                "url": f"https://127.0.0.1:{server.server_port if denial else free_port()}",
                "caBundle": base64.b64encode(plane.ca.read_bytes()).decode(),
            },
        }
        rest.create(WEBHOOKS, {"metadata": {"name": namespace}, "webhooks": [hook]})
        probe = f"{CONFIG_MAP.collection(namespace)}?dryRun=All", CONFIG_MAP.manifest("probe")
        try:
            eventually(lambda: rest.send("POST", *probe).code == (400 if denial else 500))
            yield
        finally:
            rest.delete(f"{WEBHOOKS}/{namespace}")
            server.shutdown()
