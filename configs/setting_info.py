"""Describes a setting, so that its flag, its keyword and its line in a config file all come from one field."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def about(text: str, *aliases: str, negated: str | None = None, several: bool = False) -> msgspec.Meta:
    """Returns the annotation that ends every setting's type: its help text and its other names."""
    return msgspec.Meta(description=text, extra={"aliases": aliases, "negated": negated, "several": several})


def one_or_several(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the values of a setting that takes one text or several."""
    return (value,) if isinstance(value, str) else value or ()


class SettingInfo(msgspec.Struct, frozen=True):
    name: str
    type: Any
    default: Any
    help: str
    server: bool  # it is a field of `ServerSettings`
    aliases: tuple[str, ...]
    negated: str | None  # another name for a switch, with the opposite meaning
    several: bool  # its flag takes one value or more

    @property
    def plain_types(self) -> tuple[Any, ...]:
        """The types that the setting takes, without their constraints."""
        return tuple(get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in self._alternatives)

    @property
    def is_switch(self) -> bool:
        return bool in self.plain_types

    @property
    def is_object(self) -> bool:
        """Whether its value is a JSON object."""
        kinds = [get_origin(kind) or kind for kind in self.plain_types]
        return any(isinstance(kind, type) and issubclass(kind, dict | msgspec.Struct) for kind in kinds)

    @property
    def is_list(self) -> bool:
        return get_origin(self._bare_type) is tuple

    @property
    def _bare_type(self) -> Any:
        return get_args(self.type)[0]

    @property
    def _alternatives(self) -> tuple[Any, ...]:
        """The members of a union, or else the one type."""
        is_union = get_origin(self._bare_type) in (Union, UnionType)
        return get_args(self._bare_type) if is_union else (self._bare_type,)

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the setting takes, if it takes only certain ones."""
        literals = [kind for kind in self._alternatives if get_origin(kind) is Literal]
        return tuple(choice for literal in literals for choice in get_args(literal))


def describe_settings(struct: type[msgspec.Struct], server: bool) -> dict[str, SettingInfo]:
    """Returns a `SettingInfo` for each field of a struct of settings, by name."""
    infos = {}
    for field in msgspec.structs.fields(struct):
        meta = get_args(field.type)[-1]
        infos[field.name] = SettingInfo(field.name, field.type, field.default, meta.description, server, **meta.extra)
    return infos
