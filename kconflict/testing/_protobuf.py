"""Read an object's metadata from Kubernetes' protobuf encoding, in which kubectl creates."""

from collections.abc import Iterator

PREFIX = b"k8s\x00"

_OBJECT_IN_ENVELOPE = 2
_METADATA_IN_OBJECT = 1
_METADATA_FIELDS = {1: "name", 5: "uid", 6: "resourceVersion"}
_LENGTH_DELIMITED = 2


def metadata_in(content: bytes) -> dict[str, str]:
    """Return the name, the uid and the version. Bad input raises a LookupError or a ValueError."""
    item = dict(_fields(content.removeprefix(PREFIX)))[_OBJECT_IN_ENVELOPE]
    metadata = dict(_fields(dict(_fields(item))[_METADATA_IN_OBJECT]))
    return {name: metadata.get(number, b"").decode() for number, name in _METADATA_FIELDS.items()}


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the strings and the inner messages, by their numbers. All other fields are varints."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        value, position = _varint(message, position)
        if tag & 7 == _LENGTH_DELIMITED:
            yield tag >> 3, message[position : position + value]
            position += value


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """Return the number at `start`, and the position after it."""
    value = 0
    for place, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise ValueError("This is not protobuf.")
