"""Hooking into other programs. Their every process imports this, so it imports next to nothing."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from weightwire.errors import InvalidInput, first_few


class Host(NamedTuple):
    """A program with a plug-in of ours."""

    package: str
    tested: str
    way_out: str

    def moved(self, how: str) -> str:
        try:
            installed = metadata.version(self.package)
        except metadata.PackageNotFoundError:
            installed = "of an unknown version"
        version = getattr(sys.modules.get(self.package), "__version__", installed)
        return (
            f"weightwire was tested with {self.package} {self.tested}, and in {self.package} "
            f"{version} {how}: install {self.package}=={self.tested}, or {self.way_out}"
        )

    def require(self, names: Iterable[str]) -> None:
        """Each is `module:attribute`, and is imported."""
        absent = []
        for name in names:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError):
                absent.append(name.replace(":", "."))
        if absent:
            raise InvalidInput(self.moved(f"there is no {first_few(absent)}"))


def after_import(name: str, action: Callable[[], None]) -> None:
    """Now if the module has been imported, and otherwise as soon as it is."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(name, action))


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the original, and then its arguments. Wrapping again changes nothing."""
    original = getattr(owner, name)
    if getattr(original, "_weightwire_around", None) is around:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapped)["_weightwire_around"] = around
    setattr(owner, name, wrapped)


class _Finder:
    """Stays in `sys.meta_path`: taking it out could make another thread's import skip a finder."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # An archive's modules share one loader.
                    self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
