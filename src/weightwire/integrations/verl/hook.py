"""Registers the engine at the moment that verl imports its own, and not before."""

import importlib
import importlib.util
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

log = logging.getLogger(__name__)

TESTED = "0.9.1"

_ENGINES = "verl.checkpoint_engine"


def install() -> None:
    if _ENGINES in sys.modules:
        _register()
    elif "verl" in sys.modules and importlib.util.find_spec(_ENGINES) is None:
        log.warning("%s", hooks_moved(f"there is no {_ENGINES}"))
    else:
        sys.meta_path.insert(0, _Finder())


def hooks_moved(how: str) -> str:
    version = getattr(sys.modules.get("verl"), "__version__", "of an unknown version")
    return (
        f"The checkpoint engine 'weightwire' was tested with verl {TESTED}, and in verl {version} "
        f"{how}: install verl=={TESTED}, or choose another backend"
    )


def _register() -> None:
    try:
        importlib.import_module("weightwire.integrations.verl.engine")
    except (ImportError, AttributeError, TypeError) as error:
        # This runs inside verl's own import, which must succeed for the other backends.
        log.warning("%s", hooks_moved(f"it cannot be registered ({error})"))


class _Finder:
    """Stays in `sys.meta_path`: taking it out could make another thread's import skip a finder."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _ENGINES:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == _ENGINES:  # An archive's modules share one loader.
                    _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
