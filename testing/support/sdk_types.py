"""Reads the SDKs' request types, which are TypedDicts, at run time."""

import functools
import typing

import typing_extensions


@functools.cache
def fields_of(kind):
    return typing_extensions.get_type_hints(kind)


def leaves(kind):
    """Returns the types inside unions and lists. A literal gives its values."""
    if typing.get_origin(kind) in (typing.Literal, typing_extensions.Literal):
        return list(typing.get_args(kind))
    if arguments := typing.get_args(kind):
        return [leaf for argument in arguments for leaf in leaves(argument)]
    return [kind]


def objects_at(kind, *path):
    """Returns the TypedDicts that this path of fields leads to."""
    found = [kind]
    for name in path:
        found = [leaf for outer in found for leaf in leaves(fields_of(outer).get(name))]
        found = list(dict.fromkeys(filter(typing_extensions.is_typeddict, found)))
    return found


def type_names(kind):
    return [leaf for leaf in leaves(fields_of(kind).get("type")) if isinstance(leaf, str)]


def example(kind):
    """Returns a value of about this type that is not empty."""
    if typing_extensions.is_typeddict(kind):
        return {name: example(inner) for name, inner in list(fields_of(kind).items())[:1]}
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Literal, typing_extensions.Literal):
        return arguments[-1]
    if origin is dict:
        return {"a": "b"}
    if origin is typing.Union or type(kind).__name__ == "UnionType":
        return example(arguments[0])
    if origin is not None:
        return [example(arguments[0])]
    return {bool: True, int: 2, float: 0.5}.get(kind, "x")
