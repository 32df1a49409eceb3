"""What all clouds share: obstore stores, whose deadlines and retries follow ours."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

from weightwire.errors import InvalidInput, Unauthorized
from weightwire.storage.http.client import CA_VARIABLES
from weightwire.storage.objects.clouds.variables import flag, variable

if TYPE_CHECKING:
    from obstore.store import AzureStore, GCSStore, S3Store

Store: TypeAlias = "S3Store | GCSStore | AzureStore"

_FOREVER = timedelta(days=30)
_SLOWEST_UPLOAD = 128 << 10  # Bytes a second, on one connection.
_LONGEST_RETRYING_SECONDS = 300  # A retry keeps its signature, which is good for 15 minutes.


class Cloud(ABC):
    """One bucket, as the variables were when this was made."""

    noun = "bucket"
    region = ""
    deletes_at_once = 1
    """Of a larger batch, obstore would report only the first absent object, and no more."""
    endpoint: str
    credentials: str
    """The variables that give a credential, for messages."""
    settings: str
    """Those that say where the service is."""
    anonymous_variable: str
    signs = True
    """Whether a read needs a signed URL. Otherwise `plain_url` and `headers` are enough."""
    headers: Mapping[str, str] = {}
    _query = ""

    def __init__(self, bucket: str) -> None:
        if not re.fullmatch(r"[\w$][\w.-]*", bucket, re.ASCII):
            raise InvalidInput(f"{bucket!r} is not the name of a {self.noun}: correct the URI")
        self.bucket = bucket
        self.anonymous = flag(self.anonymous_variable)
        self._stores: dict[tuple[Hashable, float, float], Store] = {}

    def store(self, silence: float, sent_bytes: int = 0, patience: float = 0) -> Store:
        """One whose requests fail after about that many seconds without a byte.

        obstore counts the time that a request takes to send as silence, so its size is allowed
        for. With `patience`, obstore itself repeats a request for about that long.
        """
        from obstore.exceptions import BaseError

        wait = _coarse(silence + sent_bytes // _SLOWEST_UPLOAD)
        patience = _coarse(min(patience, _LONGEST_RETRYING_SECONDS))
        key = (identity := self._identity(), wait, patience)
        if (store := self._stores.get(key)) is None:
            try:
                store = self._build(**_options(wait, patience))
            except (BaseError, ValueError, OSError):  # Their text may quote a key.
                raise InvalidInput(
                    f"The settings for the {self.noun} {self.bucket!r} are malformed, or name a "
                    f"file that is missing or of an unsupported kind: check {self.credentials}"
                ) from None
            current = {old: it for old, it in self._stores.items() if old[0] == identity}
            self._stores = {**current, key: store}
        return store

    def plain_url(self, key: str) -> str:
        return f"{self.endpoint}/{self.bucket}/{quote(key)}{self._query}"

    def no_credential(self) -> Unauthorized:
        return Unauthorized(
            f"No credential was found for the {self.noun} {self.bucket!r}: set {self.credentials}, "
            f"or {self.anonymous_variable}=true if it is public"
        )

    def close(self) -> None:
        self._stores = {}

    def _identity(self) -> Hashable:
        """Changes when a store must be made again."""
        return None

    @abstractmethod
    def _build(self, **options: Any) -> Store: ...


def _coarse(seconds: float) -> float:
    """A little more at most, for each value needs a store, with connections and a login."""
    return 2 ** (math.ceil(2 * math.log2(seconds)) / 2) if seconds > 0 else 0.0


def _options(silence: float, patience: float) -> dict[str, Any]:
    wait = timedelta(seconds=silence)
    client = {
        "allow_http": True,
        "connect_timeout": wait,
        "read_timeout": wait,
        "timeout": _FOREVER,
    }
    options: dict[str, Any] = {
        "client_options": client,
        # Only enough that one refused page does not restart a listing. `Retrier` does the rest.
        "retry_config": {"max_retries": 2, "retry_timeout": min(wait / 2, timedelta(seconds=1))},
    }
    if patience:
        pause = timedelta(seconds=min(patience / 8, 1.0))
        options["retry_config"] = {
            "backoff": {"init_backoff": pause, "max_backoff": 2 * pause},
            # The count ends failures that are quick, and the time lets one stall be outlived.
            "max_retries": max(math.ceil(patience), 8),
            "retry_timeout": wait + timedelta(seconds=patience),
        }
    if bundle := variable(*CA_VARIABLES):
        try:
            client["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise InvalidInput(
                f"The certificates in {bundle!r} cannot be read ({error.strerror}): correct "
                f"{' or '.join(CA_VARIABLES)}"
            ) from None
    return options
