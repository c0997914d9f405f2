"""The Status for `fail_next`: what the real server most often means by each code."""

import json
from contextlib import suppress

from kconflict._address import Address
from kconflict.testing import _statuses
from kconflict.testing._http import HttpRequest
from kconflict.testing._statuses import StatusError

_WHY = "the test ordered this failure"
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
_GENERAL = {
    400: ("BadRequest", "the server rejected our request for an unknown reason"),
    401: ("Unauthorized", "Unauthorized"),
    405: ("MethodNotAllowed", "the server does not allow this method on the requested resource"),
    406: ("NotAcceptable", "only the following media types are accepted: application/json"),
    410: ("Gone", "the server has asked for a resource that is no longer available"),
    413: ("RequestEntityTooLarge", "Request entity too large: limit is 3145728"),
    503: ("ServiceUnavailable", "the server is currently unable to handle the request"),
    504: ("Timeout", "Timeout: request did not complete within the allotted timeout"),
}


def failure(code: int, request: HttpRequest, at: Address) -> StatusError:
    is_create = request.method == "POST" and not at.name
    named = at._replace(name=_name_in(request.body)) if is_create else at
    match code:
        case 403:
            return _forbidden(_VERBS[request.method], at)
        case 404:
            return _statuses.not_found(at) if at.name else _statuses.no_such_path()
        case 409 if is_create:
            return _statuses.already_exists(named, deleting=False)
        case 409:
            return _statuses.stale(at)
        case 415:
            return _statuses.unsupported_patch_type()
        case 422:
            why = f"Forbidden: {_WHY}"
            return _statuses.invalid(named, at.kind or at.plural, "metadata", "Forbidden", why)
        case 429:
            message = "Too many requests, please try again later."
            return StatusError(429, "TooManyRequests", message, {"retryAfterSeconds": 1})
        case 500:
            return _statuses.internal_error(_WHY)
    other = f"the server responded with the status code {code} but did not return more information"
    return StatusError(code, *_GENERAL.get(code, ("InternalError" if code >= 500 else "", other)))


def _forbidden(verb: str, at: Address) -> StatusError:
    subject = at.resource + (f' "{at.name}"' if at.name else "")
    resource = f"{at.plural}/{at.subresource}".rstrip("/")
    scope = f'in the namespace "{at.namespace}"' if at.namespace else "at the cluster scope"
    message = (
        f'{subject} is forbidden: User "nobody" cannot {verb} resource "{resource}" '
        f'in API group "{at.group}" {scope}'
    )
    return StatusError(403, "Forbidden", message, _statuses.details(at, at.plural))


def _name_in(body: bytes) -> str:
    with suppress(LookupError, TypeError, ValueError):
        return str(json.loads(body)["metadata"]["name"])
    return ""
