"""One increment of a ConfigMap, as each contender would have it written."""

import functools

import stamina
import tenacity
from kubernetes import utils
from kubernetes.aio.utils import retry as aio_retry

import kconflict
from tests.support.objects import increment

OURS = ("kconflict", "kconflict, combine")
NAMES = (*OURS, "official helper", "tenacity", "stamina")

stamina.instrumentation.set_on_retry_hooks([])


def is_409(error):
    return getattr(error, "status", None) == 409


def read_and_replace(core, name):
    config_map = core.read_namespaced_config_map(name, "default")
    increment(config_map)
    core.replace_namespaced_config_map(name, "default", config_map)


async def read_and_replace_async(core, name):
    config_map = await core.read_namespaced_config_map(name, "default")
    increment(config_map)
    await core.replace_namespaced_config_map(name, "default", config_map)


def writer(peer, core, name, is_async=False):
    plain = read_and_replace_async if is_async else read_and_replace
    if peer in OURS:
        # A new ref for each write, as a reconcile function makes one.
        ref = kconflict.AsyncObjectRef if is_async else kconflict.ObjectRef
        read, combine = core.read_namespaced_config_map, peer != "kconflict"
        return lambda: ref(read, name, "default").update(increment, combine=combine)
    if peer == "seen":
        ref, last = kconflict.ObjectRef(core.read_namespaced_config_map, name, "default"), [None]
        return lambda: last.append(ref.update(increment, seen=last.pop()))
    if peer == "official helper":
        return retried(peer, lambda: plain(core, name), is_async)
    return functools.partial(retried(peer, plain), core, name)


def retried(peer, write, is_async=False):
    """`write`, as another retry than kconflict runs it."""
    if peer == "official helper":
        helper = (aio_retry if is_async else utils).retry_on_conflict
        return lambda: helper(write)
    decorators = {
        "tenacity": tenacity.retry(
            retry=tenacity.retry_if_exception(is_409),
            stop=tenacity.stop_after_attempt(5),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
            reraise=True,
        ),
        "stamina": stamina.retry(on=is_409),
        "no retry": lambda function: function,
    }
    return decorators[peer](write)
