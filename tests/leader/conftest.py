"""Electors on the real server, behind one blocking face for both drivers."""

import asyncio
import importlib
from contextlib import ExitStack

import pytest

from kconflict import AsyncLeaderElector, LeaderElector
from tests.support.clients import Client, wait
from tests.support.objects import LEASE

# No load on the machine can end such a term. A test that waits for an expiry sets its own.
TIMINGS = {"lease_duration": 601, "renew_deadline": 600, "retry_period": 0.05}


class Candidate:
    """An elector. An async one runs on a loop in the background, and its callbacks in threads."""

    def __init__(self, client, name, namespace, identity, **options):
        self.client, api = client, client.api
        if client.package != "lightkube":
            api = importlib.import_module(f"{client.package}.client").CoordinationV1Api(api)
        for key in ("on_started", "on_stopped") if client.is_async else ():
            options[key] = lambda callback=options[key]: asyncio.to_thread(callback)
        cls = AsyncLeaderElector if client.is_async else LeaderElector
        self.elector = cls(api, name, namespace, identity, **options)
        self.resign = self.elector.resign

    @property
    def is_leader(self):
        return self.elector.is_leader

    def enter(self):
        wait(self.elector.__aenter__() if self.client.is_async else self.elector.__enter__())
        return self

    def leave(self):
        wait(self.elector.__aexit__() if self.client.is_async else self.elector.__exit__())

    def wait_until_leader(self, timeout=60):
        return wait(self.elector.wait_until_leader(timeout))


@pytest.fixture(params=["kubernetes:typed", "kubernetes_asyncio:typed"], ids=["threads", "tasks"])
def client_name(request):
    return request.param


@pytest.fixture
def lease(thing):
    return thing(LEASE)


@pytest.fixture
def terms():
    """Each callback, in the order of the calls."""
    return []


@pytest.fixture
def campaign(client_name, plane, relay, lease, terms, logged, tmp_path):
    """Makes a candidate, and enters it. It leaves before the relay closes."""
    with ExitStack() as stack:

        def campaign(identity, kubeconfig=plane.kubeconfig, enter=True, **options):
            callbacks = {
                "on_started": lambda: terms.append(f"{identity} started"),
                "on_stopped": lambda: terms.append(f"{identity} stopped"),
            }
            client = Client(client_name, kubeconfig, tmp_path)
            stack.callback(client.close)
            options = TIMINGS | callbacks | options
            candidate = Candidate(client, lease.name, lease.namespace, identity, **options)
            stack.callback(candidate.leave)
            return candidate.enter() if enter else candidate

        yield campaign
