"""The public API, and what breaks a release's callers. Running this prints the snapshot."""

import enum
import importlib
import inspect
import re
from inspect import Parameter

import kconflict

MODULES = ("kconflict", "kconflict.kopf", "kconflict.testing")
_LINE = re.compile(
    r"(?P<is_async>async )?(?P<name>[\w.]+)(?P<parameters>\(.*\))?"
    r"(?:: (?P<items>.*))?(?:  # subclass of (?P<base>\w+))?"
)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD, Parameter.VAR_POSITIONAL)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def exports():
    """The dotted name of everything in an `__all__`, and the thing."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def members():
    """The exports, and their methods and properties, inherited ones included."""
    for name, value in exports():
        yield name, value
        for attribute, member in inspect.getmembers(value) if inspect.isclass(value) else ():
            code = member.fget if isinstance(member, property) else member
            is_ours = inspect.isroutine(code) and "kconflict" in str(inspect.getmodule(code))
            if is_ours and not attribute.startswith("_"):
                yield f"{name}.{attribute}", member


def declaration(name, value):
    """A line of the snapshot."""
    if isinstance(value, property):
        return name
    if isinstance(value, enum.EnumType):
        return f"{name}: {', '.join(f'{item.name}={item.value!r}' for item in value)}"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    base = f"  # subclass of {value.__base__.__name__}" if is_error else ""
    if is_error and not inspect.isfunction(value.__init__):
        return name + base
    text = str(inspect.Signature(_parameters(value))).replace("Ellipsis", "...")
    return f"{'async ' * inspect.iscoroutinefunction(value)}{name}{text}{base}"


def name_in(line):
    return _LINE.fullmatch(line)["name"]


def breaks(line, value):
    """The reasons why code written against a line of the snapshot could fail on `value`."""
    old = _LINE.fullmatch(line)
    if bool(old["is_async"]) != inspect.iscoroutinefunction(value):
        yield "changed between sync and async"
    if old["base"] and old["base"] not in [base.__name__ for base in value.__mro__]:
        yield f"is no longer a {old['base']}"
    if old["items"]:
        items = {f"{item.name}={item.value!r}" for item in value}
        yield from (f"lost {item}" for item in old["items"].split(", ") if item not in items)
    elif old["parameters"]:
        released = _parameters(eval(f"lambda {old['parameters'][1:-1]}: 0", dict(vars(kconflict))))
        yield from _broken_calls(released, _parameters(value))
        if len(getattr(value, "_fields", released)) != len(released):
            yield "no longer unpacks into as many values"
    elif not old["base"] and not isinstance(value, property):
        yield "is no longer a property"
    elif old["base"] and inspect.isfunction(value.__init__):
        yield from _broken_calls(_parameters(lambda *args: 0), _parameters(value))


def _parameters(function):
    """Without annotations, and with `...` for a default that is a private marker."""
    return [
        Parameter(p.name, p.kind, default=... if _is_private(p.default) else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def _is_private(default):
    return type(default).__name__.startswith("_")


def _broken_calls(released, current):
    unmatched = list(current)
    for position, old in enumerate(released):
        new = next((p for at, p in enumerate(current) if _serves(p, old, at == position)), None)
        if new is None:
            yield f"{old.name} was removed, renamed or moved"
            continue
        unmatched.remove(new)
        if old.default is not old.empty and new.default != old.default:
            yield f"{old.name} has another default"
    for new in unmatched:
        if new.default is new.empty and new.kind not in _VARIADIC:
            yield f"{new.name} is new and required"


def _serves(new, old, same_position):
    """Whether `new` takes the argument in every way that `old` did."""
    if old.kind in _POSITIONAL and not same_position:
        return False
    if old.kind in _VARIADIC:
        return new.kind is old.kind
    same_name = new.name == old.name or old.kind is Parameter.POSITIONAL_ONLY
    return same_name and new.kind in (old.kind, Parameter.POSITIONAL_OR_KEYWORD)


if __name__ == "__main__":
    print(*(declaration(name, value) for name, value in members()), sep="\n")
