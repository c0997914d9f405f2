"""The operator that the tests run. Each handler, named by its id, meets one real failure."""

import asyncio
import collections
import os

import kopf
from kubernetes import client, config

import kconflict
from kconflict.kopf import requeue_on_conflict
from tests.support.objects import write_stale

WIDGETS = ("example.com", "v1", "widgets")
DECORATED = os.environ["MODE"] == "decorator"
if DECORATED:
    requeue, quick = requeue_on_conflict, {}
else:
    kconflict.install()
    requeue, quick = (lambda handler: handler), {"backoff": 0.2}

core = client.CoreV1Api(config.new_client_from_config(os.environ["KUBECONFIG"]))
nobody = client.CoreV1Api(config.new_client_from_config(os.environ["KUBECONFIG_NOBODY"]))
runs = collections.Counter()


def conflict(case, namespace, times=1000):
    """In the first runs of `case`, a write with an old version."""
    runs[case] += 1
    if runs[case] <= times:
        write_stale(core, namespace, namespace)


@kopf.on.startup()
def configure(settings, **_):
    settings.posting.loggers = True
    settings.posting.level = 10
    settings.admission.server = kopf.WebhookServer(
        addr="127.0.0.1", port=int(os.environ["WEBHOOK_PORT"]), insecure=True
    )


@kopf.on.create(*WIDGETS, **quick)
@requeue
def harmless_sync(namespace, **_):
    conflict("sync", namespace, 2)


@kopf.on.create(*WIDGETS, **quick)
@requeue
async def harmless_async(namespace, **_):
    await asyncio.to_thread(conflict, "async", namespace, 2)


@kopf.timer(*WIDGETS, interval=1000, **quick)
@requeue
def harmless_timer(namespace, **_):
    conflict("timer", namespace, 2)


@kopf.daemon(*WIDGETS, **quick)
@requeue
async def harmless_daemon(namespace, **_):
    await asyncio.to_thread(conflict, "daemon", namespace, 2)


@kopf.on.create(*WIDGETS)
async def parent(**_):
    @kopf.subhandler(id="harmless_sub", **quick)
    @requeue
    def child(namespace, **_):
        conflict("sub", namespace, 2)


@kopf.on.create(*WIDGETS)
@requeue
def real_exists(namespace, **_):
    core.create_namespaced_config_map(namespace, {"metadata": {"name": namespace}})


@kopf.on.create(*WIDGETS)
@requeue
def real_forbidden(namespace, **_):
    nobody.read_namespaced_config_map(namespace, namespace)


def register(name, on, **options):
    def handler(namespace, **_):
        conflict(name, namespace, 1 if on is kopf.on.event else 1000)

    on(*WIDGETS, id=name, **options)(requeue(handler))


register("real_retries", kopf.on.create, retries=2, **quick)
register("real_permanent", kopf.on.create, errors=kopf.ErrorsMode.PERMANENT)
register("real_ignored", kopf.on.create, errors=kopf.ErrorsMode.IGNORED)
register("real_event", kopf.on.event)
register("real_index", kopf.index)
register("real-admission", kopf.on.validate)


@kopf.on.event(*WIDGETS)
@requeue
def real_temporary_in_event(namespace, **_):
    try:
        conflict("temporary", namespace, 1)
    except client.ApiException as error:
        raise kopf.TemporaryError("changed", delay=1) from error


@kopf.daemon(*WIDGETS)
@requeue
async def last_write(stopped, namespace, **_):
    await stopped.wait()
    conflict("last", namespace)


if DECORATED:

    @kopf.timer(*WIDGETS, interval=1000)
    @requeue_on_conflict(escalation=kconflict.Escalation(after=3, lasting=0, forget_after=0.001))
    def real_stuck(namespace, **_):
        conflict("stuck", namespace, 3)
