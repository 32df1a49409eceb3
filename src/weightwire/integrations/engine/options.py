"""What `--model-loader-extra-config` may say."""

from collections.abc import Mapping
from typing import NamedTuple

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput

FORMAT = "weightwire"


class Options(NamedTuple):
    model: str = ""
    version: str = ""
    """With `model`, the version to start at in place of the checkpoint."""
    checkpoint: str = ""
    """Where the weights are, if not beside the engine's config."""
    revision: str = ""

    @classmethod
    def parse(cls, extra: object) -> "Options":
        try:
            given = parse_json(extra or "{}") if isinstance(extra, str | None) else extra
        except ValueError:
            given = None
        if not (
            isinstance(given, Mapping)
            and given.keys() <= set(cls._fields)
            and all(isinstance(value, str) for value in given.values())
            and bool(given.get("model")) == bool(given.get("version"))
        ):
            raise InvalidInput(
                f"--model-loader-extra-config {repr(extra)[:200]} does not suit --load-format "
                f'{FORMAT}: give a JSON object with "model" and "version" together, "checkpoint" '
                'or "revision", all as strings. Settings are WEIGHTWIRE_* variables'
            )
        return cls(**given)

    def as_extra(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value}
