"""Plain HTTP to an API server: what tests check with, independent of every client."""

import json
from typing import Any, NamedTuple

import urllib3

MERGE = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"


class Response(NamedTuple):
    code: int
    body: Any


class Rest:
    def __init__(self, url, token="", ca=None):
        self._url = url
        self._token = token
        self._pool = urllib3.PoolManager(ca_certs=ca, maxsize=16, retries=False)

    def send(self, method, path, body=None, content_type="application/json"):
        response = self._pool.request(
            method,
            self._url + path,
            body=None if body is None else json.dumps(body),
            headers={"Authorization": f"Bearer {self._token}", "Content-Type": content_type},
        )
        is_json = response.headers.get("Content-Type") == "application/json"
        return Response(response.status, json.loads(response.data) if is_json else response.data)

    def get(self, path):
        return self._ok("GET", path)

    def exists(self, path):
        return self.send("GET", path).code == 200

    def create(self, collection, body):
        return self._ok("POST", collection, body)

    def merge(self, path, patch, manager="rival"):
        return self._ok("PATCH", f"{path}?fieldManager={manager}", patch, MERGE)

    def delete(self, path):
        return self._ok("DELETE", path)

    def _ok(self, *args):
        code, body = self.send(*args)
        assert code < 300, body
        return body
