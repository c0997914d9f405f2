"""An operator with one handler, or one plain function, for each row of log_sites.jsonl."""

import collections
import json
import logging
import os
import threading

import kopf
import lightkube
import pykube
from kubernetes import client, config
from lightkube.resources.core_v1 import ConfigMap

import kconflict.kopf
from tests.support.errors import rows

WIDGETS = ("example.com", "v1", "widgets")
NAMESPACE, WRITER = os.environ["NAMESPACE"], os.environ["WRITER"]
runs = collections.Counter()
(kconflict.kopf if os.environ["MODE"] == "kopf" else kconflict).install(retry_within=3600)


def write(row):
    """The first one is stale."""
    runs[row["id"]] += 1
    metadata = {"name": row["id"], "namespace": NAMESPACE}
    body = {"metadata": metadata | ({"resourceVersion": "1"} if runs[row["id"]] == 1 else {})}
    if row["client"] == "pykube":
        pykube.ConfigMap(pykube.HTTPClient(pykube.KubeConfig.from_file(WRITER)), body).update()
    elif row["client"] == "lightkube":
        lightkube.Client(lightkube.KubeConfig.from_file(WRITER)).replace(ConfigMap.from_dict(body))
    else:
        core.replace_namespaced_config_map(row["id"], NAMESPACE, body)


def site(row, log):
    try:
        write(row)
    except Exception as e:
        exec(row["code"], {"e": e, "log": log, "kopf": kopf, "json": json})
        if row["retried"]:
            write(row)


def register(row):
    def handler(logger, **_):
        try:
            site(row, logger if row["logger"] == "kopf" else logging.getLogger(row["id"]))
        except kopf.TemporaryError as error:
            error.delay = 0.1
            raise

    kopf.on.create(
        *WIDGETS, id=row["id"], backoff=0.1, retries=2, field="metadata.name", value=row["id"]
    )(handler)


def run_plain_sites():
    for row in rows("log_sites"):
        if not row["in_kopf_handler"]:
            try:
                site(row, logging.getLogger(row["id"]))
            except BaseException:  # Its program would end here.
                continue
    print("plain sites done\n", end="")  # In one write, between the log lines.


core = client.CoreV1Api(config.new_client_from_config(WRITER))
for row in rows("log_sites"):
    if row["in_kopf_handler"]:
        register(row)
threading.Thread(target=run_plain_sites).start()
