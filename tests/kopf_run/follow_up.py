"""An operator with no decorators, but for one. Each handler has a ConfigMap of its own name."""

import collections
import os

import kopf
import requests
from kubernetes import client, config

import kconflict.kopf
from tests.support.objects import write_stale
from tests.support.private import table

WIDGETS = ("example.com", "v1", "widgets")
core = client.CoreV1Api(config.new_client_from_config(os.environ["KUBECONFIG"]))
runs = collections.Counter()


def conflict(name, namespace, times=1):
    runs[name] += 1
    if runs[name] <= times:
        write_stale(core, name, namespace)


@kopf.on.create(*WIDGETS)
def before(namespace, **_):
    conflict("before", namespace)


undo = kconflict.kopf.install(escalation=kconflict.Escalation(after=3, lasting=0), max_wait=0.2)


@kopf.on.create(*WIDGETS)
async def parent(namespace, **_):
    @kopf.subhandler(id="sub")
    def sub(**_):
        conflict("sub", namespace)

    async def registered(**_):
        conflict("registered", namespace)

    kopf.register(registered, id="registered")


if os.environ["DECORATOR"]:  # It keeps kopf's logger filtered for good.

    @kopf.on.create(*WIDGETS)
    @kconflict.kopf.requeue_on_conflict(escalation=None)
    def decorated(namespace, **_):
        conflict("decorated", namespace, 3)


@kopf.on.create(*WIDGETS)
def reraises(namespace, logger, **_):
    try:
        conflict("reraises", namespace)
    except client.ApiException:
        logger.exception("Could not save")
        raise


@kopf.on.create(*WIDGETS)
def unwatched(namespace, retry, **_):
    settings = core.api_client.configuration
    response = requests.patch(
        f"{settings.host}/api/v1/namespaces/{namespace}/configmaps/unwatched",
        json={"metadata": {} if retry else {"resourceVersion": "1"}},
        headers={
            "Authorization": next(iter(settings.api_key.values())),
            "Content-Type": "application/merge-patch+json",
        },
        verify=settings.ssl_ca_cert,
    )
    try:
        response.raise_for_status()
    except requests.HTTPError as error:
        raise RuntimeError(f"The call failed: {error}")  # noqa: B904


@kopf.on.event(*WIDGETS)
def swallows(namespace, logger, **_):
    try:
        conflict("swallows", namespace)
    except client.ApiException as error:
        logger.error(f"Could not save: {error}")


@kopf.on.create(*WIDGETS)
def beats(namespace, logger, **_):
    try:
        conflict("beats", namespace)
    except client.ApiException:
        logger.exception("Could not save")
    core.patch_namespaced_config_map("beats", namespace, {})


@kopf.on.create(*WIDGETS, when=lambda **_: not runs["filtered"])
def filtered(namespace, **_):
    conflict("filtered", namespace)


@kopf.on.event(*WIDGETS, id="filtered")
def namesake(**_):
    """Its success is no later run of `filtered`."""


@kopf.daemon(*WIDGETS)
async def healthy(namespace, stopped, **_):
    core.patch_namespaced_config_map("healthy", namespace, {})
    runs["healthy"] += 1
    metadata = {"resourceVersion": "1"} if runs["healthy"] <= 4 else {}
    core.patch_namespaced_config_map("healthy", namespace, {"metadata": metadata})
    print("the daemon is at rest\n", end="")  # In one write, between the log lines.
    await stopped.wait()


@kopf.on.update(*WIDGETS, field="spec.replicas", new=2)
def deadline(**_):
    for entry in table._entries.all():
        entry.deadline = 0
    table.report_overdue()


@kopf.on.update(*WIDGETS, field="spec.replicas", new=3)
def announced(namespace, **_):
    try:
        conflict("announced", namespace)
    except client.ApiException:
        print("announcing\n", end="")  # In one write, between the log lines.
        raise kopf.TemporaryError("Giving up for now", delay=3600) from None


@kopf.on.update(*WIDGETS, field="spec.replicas", new=4)
def undone(namespace, retry, **_):
    undo()
    if not retry:
        raise kopf.TemporaryError("Once more, without the wrapper", delay=0)
    conflict("undone", namespace)
