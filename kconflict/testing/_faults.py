"""The faults that a test has ordered, and which write gets which."""

import inspect
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from kconflict import _checks
from kconflict._address import Address
from kconflict.testing import _statuses
from kconflict.testing._http import HttpRequest, HttpResponse
from kconflict.testing._kinds import address_in
from kconflict.testing._rival import Edit, Rival


class _Order(NamedTuple):
    """An order is one call of `conflict_next`, `fail_next` or `lose_next_response`."""

    resource: str | None  # Only a write to this resource gets the fault. None stands for any.
    times: int = 1  # This many writes have yet to get it.
    status: int = 0  # A failure is answered with this code.
    edit: Edit | None = None  # The rival of a conflict makes this edit.


class Faults:
    """This stands between the clients and the server, and gives each write its faults."""

    def __init__(self, send: Callable[[HttpRequest], HttpResponse], rival: Rival) -> None:
        self._send = send
        self._rival = rival
        self._lock = threading.Lock()
        self._conflicts: list[_Order] = []
        self._failures: list[_Order] = []
        self._losses: list[_Order] = []
        self._rival_errors: list[BaseException] = []

    def order_conflicts(self, count: int, edit: Edit | None, resource: str | None) -> None:
        _checks.count("count", count, least=0)
        if edit is not None:
            _checks.function("rival", edit)
        if inspect.iscoroutinefunction(edit):
            raise TypeError("rival runs in a thread of the server, so it must be a plain def.")
        order = _Order(_checked(resource), times=count, edit=edit)
        with self._lock:
            self._conflicts[:] = [order] if count else []

    def order_failure(self, status: int, resource: str | None) -> None:
        _checks.count("status", status, least=400)
        if status > 599:
            raise ValueError(f"status must be at most 599; got {status}.")
        with self._lock:
            self._failures.append(_Order(_checked(resource), status=int(status)))

    def order_loss(self, resource: str | None) -> None:
        with self._lock:
            self._losses.append(_Order(_checked(resource)))

    def take_rival_error(self) -> BaseException | None:
        errors, self._rival_errors = self._rival_errors, []
        return errors[0] if errors else None

    def serve(self, request: HttpRequest) -> tuple[HttpResponse, bool]:
        """The answer, and whether it is to be lost."""
        at = address_in(request.path)
        if at is None or not _is_write(request):
            return self._send(request), False
        if order := self._take(self._failures, at):
            return _statuses.ordered_failure(order.status, request, at).response(), False
        try:
            self._let_rival_in(request, at)
        except BaseException as error:  # pytest.fail() raises no Exception.
            self._rival_errors.append(error)
            why = f"the test's rival raised {type(error).__name__}; the server raises it at its end"
            return _statuses.bad_request(why).response(), False
        response = self._send(request)
        if response.code < 300 and self._take(self._losses, at):
            response.read()
            return response, True
        return response, False

    def _let_rival_in(self, request: HttpRequest, at: Address) -> None:
        is_aimed = request.method != "POST" and at.name and self._conflicts
        if is_aimed and self._rival.finds(at) and (order := self._take(self._conflicts, at)):
            self._rival.write(at, order.edit)

    def _take(self, orders: list[_Order], at: Address) -> _Order | None:
        with self._lock:
            for index, order in enumerate(orders):
                if order.resource in (None, at.plural, at.resource):
                    rest = order._replace(times=order.times - 1)
                    orders[index : index + 1] = [rest] if rest.times else []
                    return order
        return None


def _is_write(request: HttpRequest) -> bool:
    if request.method == "DELETE" and re.search(rb'"dryRun":\s*\[\s*"', request.body):
        return False
    return request.method in ("POST", "PUT", "PATCH", "DELETE") and "dryRun" not in request.query


def _checked(resource: str | None) -> str | None:
    if resource is not None:
        _checks.text("resource", resource)
        if not re.fullmatch(r"[a-z0-9.-]+", resource):
            raise ValueError(
                'resource must be a plural in lower case, such as "deployments" or '
                f'"deployments.apps"; got {resource!r}.'
            )
    return resource
