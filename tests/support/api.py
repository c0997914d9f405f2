"""The public API, as a snapshot and as the reference page. Running this rewrites the page."""

import enum
import importlib
import inspect
import re

from tests.support.process import ROOT

PAGE = ROOT / "docs" / "api.md"
MODULES = ("kconflict", "kconflict.kopf", "kconflict.testing")
_SECTION = re.compile(r"^(Args|Attributes|Raises):\n((?:    .*\n?)+)", re.MULTILINE)


def members():
    """The dotted name of each public class, function, method and property, and the thing."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            for attribute, member in vars(value).items() if inspect.isclass(value) else ():
                is_code = inspect.isfunction(member) or isinstance(member, property)
                if is_code and not attribute.startswith("_"):
                    yield f"{module.__name__}.{name}.{attribute}", member


def declaration(name, value):
    if isinstance(value, property):
        return name
    if isinstance(value, enum.EnumType):
        return f"{name}: {', '.join(f'{item.name}={item.value!r}' for item in value)}"
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    base = f"  # subclass of {value.__base__.__name__}" if is_error else ""
    if is_error and "__init__" not in vars(value):
        return name + base
    # Without annotations, which each version of Python prints in its own way.
    signature = inspect.signature(value)
    parameters = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = str(signature.replace(parameters=parameters, return_annotation=signature.empty))
    text = re.sub(r"Ellipsis|<_Default.*?>", "...", text)
    return f"{'async ' * inspect.iscoroutinefunction(value)}{name}{text}{base}"


def _as_list(section):
    entries = re.split(r"\n    (?! )", section[2].strip())
    pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
    return f"{section[1]}:\n\n" + "".join(f"- `{name}`: {text}\n" for name, text in pairs)


def reference():
    parts = ["# API reference", "<!-- Made from the docstrings by tests/support/api.py. -->"]
    for name, value in members():
        module = max((m for m in MODULES if name.startswith(f"{m}.")), key=len)
        title = name.removeprefix(f"{module}.")
        parts += [
            f"{'###' if '.' in title else '##'} {title}",
            f"```text\n{declaration(title if '.' in title else name, value)}\n```",
            _SECTION.sub(_as_list, inspect.getdoc(value)).strip(),
        ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
