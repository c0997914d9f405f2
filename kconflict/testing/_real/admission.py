"""Wait until the server's admission control has caught up with its policies and quotas.

It learns of them by a watch, and does not say when it has. But a watch keeps its order. So a probe
of our own is written last, and once a dry run meets the probe, all that came before is in force.
"""

import uuid
from contextlib import ExitStack

from kconflict._json.encode import Json
from kconflict.testing._activity import holds_within
from kconflict.testing._http import Backdoor

_POLICIES = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies"
_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"
# The probes are for kinds and a namespace that hardly any test uses.
_RUNTIME_CLASSES = "/apis/node.k8s.io/v1/runtimeclasses"
_QUIET_NAMESPACE = "/api/v1/namespaces/kube-node-lease"
# A webhook or a policy of the test's own can block a probe. Then the wait just takes this long.
_WITHIN = 5


def catch_up(backdoor: Backdoor, resources: set[str]) -> None:
    """Wait for whichever of the `resources`, which have just been written, admission goes by."""
    if any(resource.startswith("validatingadmissionpolic") for resource in resources):
        _await_policies(backdoor)
    if "resourcequotas" in resources:
        _await_quotas(backdoor)


def _await_policies(backdoor: Backdoor) -> None:
    name = _probe_name()
    rule = {"apiGroups": ["node.k8s.io"], "apiVersions": ["*"], "resources": ["runtimeclasses"]}
    policy = {
        "matchConstraints": {"resourceRules": [rule | {"operations": ["CREATE"]}]},
        # It goes on for up to a second after its deletion, so it lets every other name pass.
        "validations": [{"expression": f"object.metadata.name != '{name}'"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    attempt = {"metadata": {"name": name}, "handler": "probe"}
    with ExitStack() as cleanup:
        _create_for_now(cleanup, backdoor, _POLICIES, name, policy)
        _create_for_now(cleanup, backdoor, _BINDINGS, name, binding)
        holds_within(_WITHIN, lambda: _is_denied_by(backdoor, name, _RUNTIME_CLASSES, attempt))


def _await_quotas(backdoor: Backdoor) -> None:
    name = _probe_name()
    attempt = {"metadata": {"name": name}}

    def is_denied() -> bool:
        return _is_denied_by(backdoor, name, f"{_QUIET_NAMESPACE}/configmaps", attempt)

    # For a namespace with no quota, the server makes a list of its own and keeps that for a while.
    # If the probe were on that list, it would be in force before the watch had caught up.
    is_denied()
    with ExitStack() as cleanup:
        quotas, spec = f"{_QUIET_NAMESPACE}/resourcequotas", {"hard": {"count/configmaps": "0"}}
        _create_for_now(cleanup, backdoor, quotas, name, spec)
        backdoor.ask("PATCH", f"{quotas}/{name}/status", {"status": spec})
        holds_within(_WITHIN, is_denied)
    holds_within(_WITHIN, lambda: not is_denied())


def _probe_name() -> str:
    return f"kconflict-probe-{uuid.uuid4().hex}"


def _create_for_now(
    cleanup: ExitStack, backdoor: Backdoor, collection: str, name: str, spec: Json
) -> None:
    backdoor.ask("POST", collection, {"metadata": {"name": name}, "spec": spec})
    cleanup.callback(backdoor.ask, "DELETE", f"{collection}/{name}")


def _is_denied_by(backdoor: Backdoor, probe: str, collection: str, item: Json) -> bool:
    message: str = backdoor.ask("POST", f"{collection}?dryRun=All", item)[1].get("message", "")
    # The message begins by naming the object, which has the probe's name too.
    return probe in message.partition(": ")[2]
