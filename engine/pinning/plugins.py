"""Builds a plugin from the pinned contents of its model."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from continuo.configs.errors import BadInputError
from continuo.configs.pins import PinnedParameter
from continuo.engine.pinning.digests import stamp_of
from continuo.engine.pinning.views import View, read_pinned

Plugin = TypeVar("Plugin")

_MOST_FILES = 10_000


def build_pinned(pinned: Mapping[str, PinnedParameter], build: Callable[[dict[str, str]], Plugin]) -> Plugin:
    """`build` gets the paths that replace some parameters. They last as long as the process."""

    def build_in(view: View) -> Plugin:
        return build({name: str(_path_in(view, parameter)) for name, parameter in pinned.items()})

    return read_pinned(build_in, keeps_view=True) if pinned else build({})


def files_under(folder: Path, file_name: str) -> list[str]:
    """A folder's files, at any depth; or one file, with those whose names extend its own, as model.onnx.data does."""
    if file_name:
        return sorted(path.name for path in folder.iterdir() if path.name.startswith(file_name) and path.is_file())
    names: list[str] = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        paths = [Path(parent, name) for name in files if not name.startswith(".")]
        names += [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
        if len(names) > _MOST_FILES:
            raise BadInputError(
                f"{folder} has more than {_MOST_FILES} files; name the folder that holds just the model"
            )
    return sorted(names)


def _path_in(view: View, parameter: PinnedParameter) -> Path:
    is_in_place = parameter.keeps_its_path and _is_untouched(parameter)
    folder = view.watch(parameter.folder) if is_in_place else view.add(parameter.folder)
    return folder / os.fsdecode(parameter.file_name)


def _is_untouched(parameter: PinnedParameter) -> bool:
    folder = Path(os.fsdecode(parameter.folder.origin))
    stamps = {os.fsdecode(file.name): file.stamp for file in parameter.folder.files}
    names = files_under(folder, os.fsdecode(parameter.file_name)) if folder.is_dir() else []
    return {name: stamp_of(folder / name) for name in names} == stamps
