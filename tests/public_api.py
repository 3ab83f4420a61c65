"""The public API as text. `python -m tests.public_api > tests/public_api.txt` records an addition to it."""

import argparse
import ast
import dataclasses
import inspect
import types
import typing

import nbkit
from nbkit.cli._main import build_parser

# Users get these from a function, so their constructors are not part of the API.
MADE_BY_NBKIT = {
    *("DepthMap", "FormatPreview", "GroupStep", "History", "Layer", "Model", "Preview", "Progress"),
    *("TensorInfo", "TextData", "Transfer", "Verification", "WeightStore"),
}


def signature(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and " at 0x" in repr(default):
            default = ...
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def ours(thing):
    return getattr(thing, "__module__", "").startswith("nbkit")


def is_set_on_self(node):
    return isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    bases = list(filter(ours, reversed(kind.__mro__)))
    found = {member: value for base in bases for member, value in vars(base).items()}
    stores = (node for base in bases for node in ast.walk(ast.parse(inspect.getsource(base))) if is_set_on_self(node))
    assigned = [node.attr for node in stores]
    for member in sorted({*fields, *found, *assigned}):
        if not member.startswith("_"):
            value = found.get(member)
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def returned_classes(function):
    """Results are public through the functions that return them, though their classes have no public name."""
    annotation = inspect.signature(function).return_annotation
    return [each for each in (annotation, *typing.get_args(annotation)) if inspect.isclass(each) and ours(each)]


def names(prefix, module):
    listed = getattr(module, "__all__", None) or [name for name, value in vars(module).items() if ours(value)]
    for name in sorted(listed):
        value = getattr(module, name)
        if isinstance(value, types.ModuleType):
            yield from names(f"{prefix}.{name}", value)
        else:
            yield f"{prefix}.{name}", value


def flags(prefix, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield f"{prefix} {name}"
                yield from flags(f"{prefix} {name}", command)
        elif not isinstance(action, argparse._HelpAction):
            yield f"{prefix} {', '.join(action.option_strings) or action.dest.upper()}"


def describe():
    public = dict(names("nbkit", nbkit))
    results = set()
    for name, value in public.items():
        if not inspect.isclass(value):
            yield name + signature(value)
            results.update(returned_classes(value))
        elif issubclass(value, Exception):
            yield f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
        else:
            made_by_users = value.__name__ not in MADE_BY_NBKIT and not getattr(value, "_is_protocol", False)
            yield name + (signature(value.__init__) if made_by_users else "")
            yield from members(name, value)
            methods = (each.fget if isinstance(each, property) else each for each in vars(value).values())
            public_methods = (each for each in methods if inspect.isfunction(each) and each.__name__[0] != "_")
            results.update(kind for method in public_methods for kind in returned_classes(method))
    for kind in sorted(results - set(public.values()), key=lambda kind: kind.__name__):
        yield from members(f"<{kind.__name__}>", kind)
    yield from flags("$ nbkit", build_parser())


if __name__ == "__main__":
    print(*describe(), sep="\n")
