"""Registers the engine at the moment that verl imports its own, and not before."""

import importlib
import importlib.util
import logging
import sys

from weightwire.integrations.hooks import Host, after_import

log = logging.getLogger(__name__)

VERL = Host("verl", "0.9.1", "choose another checkpoint backend")

_ENGINES = "verl.checkpoint_engine"


def install() -> None:
    is_known = _ENGINES in sys.modules or "verl" not in sys.modules
    if is_known or importlib.util.find_spec(_ENGINES) is not None:
        after_import(_ENGINES, _register)
    else:
        log.warning("%s", VERL.moved(f"there is no {_ENGINES}"))


def _register() -> None:
    try:
        importlib.import_module("weightwire.integrations.verl.engine")
    except (ImportError, AttributeError, TypeError) as error:
        # This runs inside verl's own import, which must succeed for the other backends.
        log.warning("%s", VERL.moved(f"it cannot be registered ({error})"))
