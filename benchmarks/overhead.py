"""What kconflict costs in time and memory where there is no contention."""

import contextlib
import copy
import gc
import inspect
import itertools
import json
import logging
import os
import sys
import timeit
import types
import unittest.mock

import structlog
from kubernetes import client

import kconflict
from benchmarks.contention import create_counter
from tests.support.errors import STALE, conflict
from tests.support.helpers import api_client
from tests.support.objects import write_stale
from tests.support.private import MAX_TEXT, Reply, diff, official, rebase, table, to_json


def fastest(*cases, number, repeat=60):
    """Seconds per call of each case: the best of many interleaved batches.

    A case is a context manager factory that gives the function to time.
    """
    best = [float("inf")] * len(cases)
    for _ in range(repeat):
        for index, case in enumerate(cases):
            with case() as function:
                best[index] = min(best[index], timeit.timeit(function, number=number) / number)
    return best


def plainly(function):
    return lambda: contextlib.nullcontext(function)


@contextlib.contextmanager
def json_logger(*ours):
    processors = structlog.processors
    with open(os.devnull, "w") as out:
        structlog.configure(
            processors=[
                processors.add_log_level,
                *ours,
                processors.TimeStamper("iso"),
                processors.format_exc_info,
                processors.JSONRenderer(),
            ],
            wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
            logger_factory=structlog.WriteLoggerFactory(out),
        )
        yield structlog.get_logger().bind(key="default/web")
    structlog.reset_defaults()


def with_and_without_processor(emit, number):
    @contextlib.contextmanager
    def case(*ours):
        with json_logger(*ours) as log:
            yield lambda: emit(log)

    return fastest(lambda: case(kconflict.DowngradeConflicts()), case, number=number)


def info_event():
    return with_and_without_processor(lambda log: log.info("Reconciled", replicas=3), 1000)


def conflict_event(kubeconfig):
    """Seconds to downgrade a real 409 anew, to downgrade one again, and to log one."""
    core = client.CoreV1Api(api_client(kubeconfig))
    name = create_counter(core)
    # As in an operator, logging is set up before the conflict, so its request is seen.
    processor = kconflict.DowngradeConflicts()

    def refused():
        try:
            write_stale(core, name, "default")
        except client.ApiException as error:
            return error
        raise AssertionError("The stale write succeeded.")

    @contextlib.contextmanager
    def case(different, *ours):
        errors = itertools.cycle([refused() for _ in range(different)])
        with json_logger(*ours) as log:
            yield lambda: log.error("Reconciler error", exc_info=next(errors))

    cases = (lambda: case(50, processor), lambda: case(1, processor), lambda: case(1))
    times = fastest(*cases, number=50, repeat=40)
    table.forget()
    return times


def watched_request(kubeconfig):
    """Seconds for a plain patch with the wrapper at work, and with no wrapper at all."""
    core = client.CoreV1Api(api_client(kubeconfig))
    name, body = create_counter(core), {"data": {"count": "1"}}
    return with_and_without_wrapper(
        lambda: core.patch_namespaced_config_map(name, "default", body),
        "PATCH",
        f"{core.api_client.configuration.host}/api/v1/namespaces/default/configmaps/{name}-%d",
    )


def watched_list(kubeconfig):
    """The same for about the quickest list there is, which has one small object."""
    core = client.CoreV1Api(api_client(kubeconfig))
    selector = f"metadata.name={create_counter(core)}"
    return with_and_without_wrapper(
        lambda: core.list_namespaced_config_map("default", field_selector=selector),
        "GET",
        f"{core.api_client.configuration.host}/api/v1/namespaces/team-%d/configmaps"
        "?labelSelector=app&limit=500",
    )


def with_and_without_wrapper(request, method, url):
    """The wrapper's cost is far below a request's jitter, so it is timed around a canned answer.

    That is added to the fastest real request. A conflict is open meanwhile, and each `url` is new,
    so it takes no shortcut and finds nothing in a cache.
    """
    rest = client.rest.RESTClientObject
    with unittest.mock.patch.object(rest, "request", inspect.unwrap(rest.request)):
        [plain] = fastest(plainly(request), number=5)
    undo = kconflict.install()
    logging.getLogger("benchmark").error("failed", exc_info=conflict())
    answer = types.SimpleNamespace(status=200)
    seam = official.Official.seams[0]
    wrapped = seam.wrap(lambda *args, **kwargs: answer)
    urls = (url % n for n in itertools.count())
    [wrapper] = fastest(plainly(lambda: wrapped(None, method, next(urls))), number=100)
    undo()
    return plain + wrapper, plain


def stdlib_record():
    @contextlib.contextmanager
    def case(installed):
        log = logging.getLogger("benchmark")
        log.setLevel(logging.INFO)
        undo = kconflict.install() if installed else lambda: None
        with open(os.devnull, "w") as out:
            log.handlers[:] = [logging.StreamHandler(out)]
            yield lambda: log.info("Reconciled %s", "default/web")
        undo()

    return fastest(lambda: case(True), lambda: case(False), number=1000)


def diff_of_object(kilobytes):
    old = {"data": {f"key-{n}": "x" * 85 for n in range(kilobytes * 10)}}
    new = json.loads(json.dumps(old))
    new["data"][f"key-{kilobytes * 10 - 1}"] = "edited"
    return lambda: diff(old, to_json(new))


def diff_of_list(length):
    """The slow path: typed elements, copied, with one removed in front and one edited."""
    old = [client.V1EnvVar(name=f"NAME_{n}", value="x") for n in range(length)]
    new = copy.deepcopy(old)[1:]
    new[length // 2].value = "edited"
    stored = json.loads(json.dumps(to_json({"env": old})))
    return lambda: diff(stored, rebase(stored, to_json({"env": old}), to_json({"env": new})))


def text_match(length):
    """The slowest of several texts that are built to make a matcher backtrack."""
    units = ["context: ", "a", "a/", "[", 'a "', "A", f"{STALE}, ", "409\nReason: ", "no ", "\\"]
    texts = [(unit * length)[: length - len(STALE)] + STALE for unit in units]
    texts.append("A" * (length - len(STALE) - 3) + f"a: {STALE}")
    cases = [plainly(lambda text=text: kconflict.classify(text)) for text in texts]
    return max(fastest(*cases, number=1, repeat=5))


def small_and_large(small, large):
    """In batches of equal length, as a short batch more easily finds a quiet moment."""
    ten_small, one_large = fastest(
        plainly(lambda: [small() for _ in range(10)]), plainly(large), number=1
    )
    return ten_small / 10, one_large


def growth():
    """Pairs of seconds for a small input, and for one ten times its size."""
    return {
        "object": small_and_large(diff_of_object(100), diff_of_object(1000)),
        "list": small_and_large(diff_of_list(500), diff_of_list(5000)),
        "text": [text_match(MAX_TEXT // 10), text_match(MAX_TEXT)],
    }


def live_bytes():
    """The size of all objects in the process. tracemalloc would make each write far slower."""
    gc.collect()
    waiting, found = gc.get_objects(), {}
    while waiting:
        if id(one := waiting.pop()) not in found:
            found[id(one)] = sys.getsizeof(one, 0)
            # A dict does not report its keys if they are all strings.
            waiting += [*gc.get_referents(one), *(one if type(one) is dict else ())]
    return sum(found.values())


def memory(*counts):
    """Bytes still held after each of these numbers of objects were written and logged.

    The transport is a canned answer, so that all of the memory is kconflict's.
    """
    read = client.CustomObjectsApi(
        client.ApiClient(client.Configuration(host="http://127.0.0.1:1"))
    ).get_cluster_custom_object
    body = b'{"metadata": {"resourceVersion": "%d"}, "spec": {"replicas": %d}}'
    answers = {"GET": Reply(200, {}, body % (1, 1)), "PATCH": Reply(200, {}, body % (2, 2))}

    async def send(request):
        return answers[request.method]

    processor = kconflict.DowngradeConflicts(escalation=kconflict.Escalation())
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())  # Takes the reports.
    held, before = [], live_bytes()
    for n in range(1, max(counts) + 1):
        ref = kconflict.ObjectRef(read, "example.com", "v1", "widgets", f"widget-{n}")
        ref._client.adapter.send = send
        ref.update(lambda obj: obj["spec"].update(replicas=2))
        processor(None, "error", {"event": "failed", "exc_info": conflict(f"widget-{n}")})
        if n in counts:
            held.append(live_bytes() - before)
    table.forget()
    return held


def follow_up_memory(objects):
    """Bytes held after a conflict of each object was logged, as kopf does, and none retried."""
    log = logging.Logger("benchmark")
    log.addHandler(logging.NullHandler())
    log.addFilter(kconflict.ConflictFilter(escalation=kconflict.Escalation(), retry_within=3600))
    before = live_bytes()
    for n in range(objects):
        name = f"widget-{n}"
        k8s_ref = {"kind": "Widget", "namespace": "default", "name": name, "uid": f"{n:036}"}
        log.error("failed", exc_info=conflict(name), extra={"k8s_ref": k8s_ref})
    held = live_bytes() - before
    table.forget()
    return held
