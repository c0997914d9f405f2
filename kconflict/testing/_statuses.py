"""The failures that the test servers make up, in the real server's words."""

from kconflict._address import Address, qualified
from kconflict._json.encode import Json
from kconflict._recognise.quotes import ADVICE
from kconflict.testing._http import HttpRequest, HttpResponse

HEAD: Json = {"kind": "Status", "apiVersion": "v1", "metadata": {}}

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


class StatusError(Exception):
    """A refusal, which the client gets as a Status."""

    def __init__(self, code: int, reason: str, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.body: Json = {
            **HEAD,
            "status": "Failure",
            "message": message,
            **({"reason": reason} if reason else {}),
            **({} if details is None else {"details": details}),
            "code": code,
        }

    def response(self) -> HttpResponse:
        wait = self.body.get("details", {}).get("retryAfterSeconds")
        headers = [("Retry-After", str(wait))] if wait else []
        return HttpResponse.of(self.code, self.body, *headers)


def details(at: Address, kind: str) -> Json:
    named = {"name": at.name, "group": at.group, "kind": kind}
    return {key: value for key, value in named.items() if value}


def not_modelled(what: str) -> StatusError:
    message = f"FakeApiServer does not model {what}. Use kconflict.testing.RealApiServer."
    return StatusError(501, "NotImplemented", message)


def bad_request(message: str) -> StatusError:
    return StatusError(400, "BadRequest", message)


def internal_error(why: str) -> StatusError:
    causes = [{"message": why}]
    return StatusError(500, "InternalError", f"Internal error occurred: {why}", {"causes": causes})


def no_such_path() -> StatusError:
    return StatusError(404, "NotFound", "the server could not find the requested resource", {})


def not_found(at: Address) -> StatusError:
    message = f'{at.resource} "{at.name}" not found'
    return StatusError(404, "NotFound", message, details(at, at.plural))


def already_exists(at: Address, *, deleting: bool) -> StatusError:
    message = f'{at.resource} "{at.name}" already exists'
    prefix = "object is being deleted: " if deleting else ""
    return StatusError(409, "AlreadyExists", prefix + message, details(at, at.plural))


def conflict(at: Address, why: str, kind: str | None = None) -> StatusError:
    kind = kind or at.plural
    message = f'Operation cannot be fulfilled on {qualified(kind, at.group)} "{at.name}": {why}'
    return StatusError(409, "Conflict", message, details(at, kind))


def stale(at: Address) -> StatusError:
    return conflict(at, f"the object has been modified{ADVICE}")


def wrong_uid(at: Address, given: str, stored: str) -> StatusError:
    group = "" if at.is_built_in else at.group
    key = "/".join(filter(None, ("/registry", group, at.plural, at.namespace, at.name)))
    return conflict(
        at,
        f"StorageError: invalid object, Code: 4, Key: {key}, ResourceVersion: 0, "
        f"AdditionalErrorMsg: Precondition failed: UID in precondition: {given}, "
        f"UID in object meta: {stored}",
    )


def failed_precondition(at: Address, kind: str, field: str, given: str, stored: str) -> StatusError:
    fate = "deleted and then recreated" if field == "UID" else "modified"
    why = (
        f"the {field} in the precondition ({given}) does not match the {field} in record "
        f"({stored}). The object might have been {fate}"
    )
    return conflict(at, why, kind)


def invalid(at: Address, kind: str, field: str, reason: str, why: str) -> StatusError:
    message = f'{qualified(kind, at.group)} "{at.name}" is invalid: {field}: {why}'
    cause = {"reason": f"FieldValue{reason}", "message": why, "field": field}
    return StatusError(422, "Invalid", message, {**details(at, kind), "causes": [cause]})


def patch_does_not_apply() -> StatusError:
    message = "the server rejected our request due to an error in our request"
    return StatusError(422, "Invalid", message, {})


def unsupported_patch_type() -> StatusError:
    message = (
        "the body of the request was in an unknown format - accepted media types include: "
        "application/json-patch+json, application/merge-patch+json, application/apply-patch+yaml"
    )
    return StatusError(415, "UnsupportedMediaType", message)


def ordered_failure(code: int, request: HttpRequest, at: Address) -> StatusError:
    """Return the Status for `fail_next`: what the real server most often means by the code."""
    is_create = request.method == "POST" and not at.name
    named = at._replace(name=request.name_in_body) if is_create else at
    match code:
        case 403:
            return _forbidden(_VERBS[request.method], at)
        case 404:
            return not_found(at) if at.name else no_such_path()
        case 409 if is_create:
            return already_exists(named, deleting=False)
        case 409:
            return stale(at)
        case 415:
            return unsupported_patch_type()
        case 422:
            why = f"Forbidden: {_WHY}"
            return invalid(named, at.kind or at.plural, "metadata", "Forbidden", why)
        case 429:
            message = "Too many requests, please try again later."
            return StatusError(429, "TooManyRequests", message, {"retryAfterSeconds": 1})
        case 500:
            return internal_error(_WHY)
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
    return StatusError(403, "Forbidden", message, details(at, at.plural))
