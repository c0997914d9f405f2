"""The failures that the test servers make up, in the real server's words."""

from kconflict._address import Address, qualified
from kconflict._json.encode import Json
from kconflict.testing._http import HttpResponse


class StatusError(Exception):
    def __init__(self, code: int, reason: str, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.body: Json = {
            "kind": "Status",
            "apiVersion": "v1",
            "metadata": {},
            "status": "Failure",
            "message": message,
            **({"reason": reason} if reason else {}),
            **({} if details is None else {"details": details}),
            "code": code,
        }

    def response(self) -> HttpResponse:
        wait = self.body.get("details", {}).get("retryAfterSeconds")
        return HttpResponse.of(
            self.code, self.body, *([("Retry-After", str(wait))] if wait else [])
        )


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
    return conflict(
        at,
        "the object has been modified; please apply your changes to the latest version and try "
        "again",
    )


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
