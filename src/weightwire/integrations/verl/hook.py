"""Registers the engine at the moment that verl imports its own, and not before."""

import importlib
import importlib.util
import logging
import sys

from weightwire.integrations.hooks import after_import

log = logging.getLogger(__name__)

TESTED = "0.9.1"

_ENGINES = "verl.checkpoint_engine"


def install() -> None:
    is_known = _ENGINES in sys.modules or "verl" not in sys.modules
    if is_known or importlib.util.find_spec(_ENGINES) is not None:
        after_import(_ENGINES, _register)
    else:
        log.warning("%s", hooks_moved(f"there is no {_ENGINES}"))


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
