"""Builds a plugin from the pinned contents of its model."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from continuo.configs.errors import BadInputError
from continuo.configs.pins import PinnedParameter
from continuo.engine.pinning.digests import stamps_of
from continuo.engine.pinning.views import View, read_pinned

Plugin = TypeVar("Plugin")

_MAX_FILES = 10_000


def build_pinned(pinned: Mapping[str, PinnedParameter], build: Callable[[dict[str, str]], Plugin]) -> Plugin:
    """Calls `build` with a path for each pinned parameter, by its name. The paths last as long as the process."""

    def build_in(view: View) -> Plugin:
        return build({name: str(_path_in(view, parameter)) for name, parameter in pinned.items()})

    return read_pinned(build_in, keeps_view=True) if pinned else build({})


def files_under(folder: Path, file_name: str) -> list[str]:
    """Lists a folder's files at any depth, or else `file_name` and those that extend it, such as model.onnx.data."""
    if file_name:
        return sorted(path.name for path in folder.iterdir() if path.name.startswith(file_name) and path.is_file())
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        paths = [Path(parent, name) for name in files if not name.startswith(".")]
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
        if len(names) > _MAX_FILES:
            raise BadInputError(f"{folder} has more than {_MAX_FILES} files; name the folder that holds just the model")
    return sorted(names)


def _path_in(view: View, parameter: PinnedParameter) -> Path:
    is_in_place = parameter.keeps_its_path and _is_untouched(parameter)
    folder = view.add_in_place(parameter.folder) if is_in_place else view.add(parameter.folder)
    return folder / os.fsdecode(parameter.file_name)


def _is_untouched(parameter: PinnedParameter) -> bool:
    folder = Path(os.fsdecode(parameter.folder.origin))
    stamps = {os.fsdecode(file.name): file.stamp for file in parameter.folder.files}
    names = files_under(folder, os.fsdecode(parameter.file_name)) if folder.is_dir() else []
    return stamps_of(folder, names) == stamps
