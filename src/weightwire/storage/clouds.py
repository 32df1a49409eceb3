"""Each cloud's usual variables and files, made into an obstore store.

obstore reads many variables by itself, and those go on working. This adds the ones that it lacks,
and checks those that would make it panic.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import quote

from weightwire.errors import InvalidInput, Unauthorized

if TYPE_CHECKING:
    from botocore.credentials import ReadOnlyCredentials
    from obstore.store import AzureStore, GCSStore, S3Store

Store: TypeAlias = "S3Store | GCSStore | AzureStore"

_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?(/[\w.~%-]+)*", re.ASCII | re.I
)
_AZURE_HOST = re.compile(
    r"([a-z0-9]+)\.(?:dfs|blob)\.(core\.(?:windows\.net|usgovcloudapi\.net|chinacloudapi\.cn))"
)
_AZURE_VERSION = "2023-11-03"  # Without one, an anonymous read is answered as in 2009.
_FOREVER = timedelta(days=30)
_SLOWEST_UPLOAD = 128 << 10  # Bytes a second, on one connection.
_LONGEST_RETRYING_SECONDS = 300  # A retry keeps its signature, which is good for 15 minutes.
_KEYS_LIFE = timedelta(minutes=6)  # obstore asks again once five minutes are left.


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
        self.anonymous = _flag(self.anonymous_variable)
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


class Amazon(Cloud):
    """botocore finds the credential, because obstore knows no profiles, SSO or helper programs."""

    credentials = "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
    settings = "AWS_REGION and AWS_ENDPOINT_URL"
    anonymous_variable = "AWS_SKIP_SIGNATURE"
    deletes_at_once = 1000  # To S3, an absent one is no error.

    def __init__(self, bucket: str) -> None:
        import botocore.session
        from botocore.exceptions import BotoCoreError, ClientError

        super().__init__(bucket)
        # With these, only obstore knows the address of an object.
        self._hosted = _flag("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") or _flag("AWS_S3_EXPRESS")
        self.signs = not self.anonymous or self._hosted
        session = botocore.session.Session()
        try:
            profile = session.get_scoped_config()
            services = session.full_config.get("services", {}).get(profile.get("services"), {})
            self._source = None if self.anonymous else session.get_credentials()
        except (BotoCoreError, ClientError, OSError, ValueError) as error:
            raise self._unusable(error) from None
        if self._source is None and not self.anonymous:
            raise self.no_credential()
        self._custom = _endpoint(
            _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or services.get("s3", {}).get("endpoint_url")
            or profile.get("endpoint_url", ""),
            "AWS_ENDPOINT_URL",
        )
        region = _variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
        self.move_to(region or "us-east-1")

    def move_to(self, region: str) -> None:
        if not re.fullmatch(r"[\w-]+", region, re.ASCII):
            raise InvalidInput(f"{region!r} is not the name of a region: correct AWS_REGION")
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        self.region, self.endpoint = region, self._custom or f"https://s3.{region}.{domain}"

    def _identity(self) -> Hashable:
        return self.region, self._keys()

    def _keys(self) -> "ReadOnlyCredentials | None":
        """botocore renews temporary ones in good time."""
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return None if self._source is None else self._source.get_frozen_credentials()
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            raise self._unusable(error) from None

    def _build(self, **options: Any) -> Store:
        from obstore.store import S3Store

        if self._custom or not self._hosted:
            options["aws_endpoint_url_s3"] = self.endpoint  # This one outranks the variables.
        keys = self._clean_keys()

        def provide() -> dict[str, Any]:
            """One upload may outlast a temporary key."""
            nonlocal keys
            with suppress(InvalidInput, Unauthorized):  # The old ones may still do.
                keys = self._clean_keys()
            access, secret, token = keys
            return {
                "access_key_id": access,
                "secret_access_key": secret,
                "token": token or None,
                "expires_at": datetime.now(UTC) + _KEYS_LIFE if token else None,
            }

        # Keys given any other way would be mixed with what is left in the variables.
        options.update(credential_provider=provide, conditional_put="etag")
        return S3Store(self.bucket, region=self.region, skip_signature=self.anonymous, **options)

    def _clean_keys(self) -> list[str]:
        return [_secret(part or "", self.credentials) for part in (self._keys() or ("",) * 3)[:3]]

    def _unusable(self, error: Exception) -> InvalidInput | Unauthorized:
        """The error's own text is left out, as it may hold what a helper program printed."""
        from botocore import exceptions

        if isinstance(error, exceptions.ProfileNotFound):
            return InvalidInput(
                f"The AWS profile {error.kwargs['profile']!r} does not exist: correct AWS_PROFILE"
            )
        if isinstance(error, exceptions.ConfigParseError | exceptions.InvalidConfigError):
            return InvalidInput(
                "The AWS config or credentials file is malformed: correct it, or name another in "
                "AWS_CONFIG_FILE or AWS_SHARED_CREDENTIALS_FILE"
            )
        return Unauthorized(
            f"The AWS credential cannot be loaded ({type(error).__name__}): log in again, or "
            f"check {self.credentials}"
        )


class Google(Cloud):
    credentials = "GOOGLE_APPLICATION_CREDENTIALS"
    settings = "GOOGLE_BASE_URL and STORAGE_EMULATOR_HOST"
    anonymous_variable = "GOOGLE_SKIP_SIGNATURE"

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        if emulator := _variable("STORAGE_EMULATOR_HOST"):
            self.anonymous = True  # As in Google's own clients: an emulator gets no credential.
            emulator = emulator if "://" in emulator else f"http://{emulator}"
        self.endpoint = (
            _endpoint(emulator, "STORAGE_EMULATOR_HOST")
            or _endpoint(_variable("GOOGLE_BASE_URL"), "GOOGLE_BASE_URL")
            or "https://storage.googleapis.com"
        )
        self._token = _secret(_variable("GOOGLE_BEARER_TOKEN"), "GOOGLE_BEARER_TOKEN")
        self.signs = not (self.anonymous or self._token)
        if self._token and not self.anonymous:
            self.headers = {"Authorization": f"Bearer {self._token}"}

    def _build(self, **options: Any) -> Store:
        from obstore.store import GCSStore

        if self.anonymous:  # To write, obstore would look for a credential all the same.
            options["bearer_token"] = "anonymous"
        elif self._token:
            options["bearer_token"] = self._token
        return GCSStore(
            self.bucket, base_url=self.endpoint, skip_signature=self.anonymous, **options
        )


class Azure(Cloud):
    noun = "container"
    credentials = "AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN"
    settings = "AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_ENDPOINT"
    anonymous_variable = "AZURE_SKIP_SIGNATURE"

    def __init__(self, authority: str) -> None:
        """From `container`, or `container@account.dfs.core.windows.net`."""
        container, at, host = authority.partition("@")
        super().__init__(container)
        fields = _connection_string() or _azure_variables()
        if at:
            # A token would go to whichever host this is, so it must be one of Azure's.
            if not (named := _AZURE_HOST.fullmatch(host)):
                raise InvalidInput(
                    f"{host!r} is not an Azure storage account's host: write az://CONTAINER/PATH, "
                    f"and set {self.settings}"
                )
            if fields.get("accountname", named[1]) != named[1]:
                raise InvalidInput(
                    f"The URI names the account {named[1]!r}, and the variables name "
                    f"{fields['accountname']!r}: correct or unset AZURE_STORAGE_ACCOUNT and "
                    "AZURE_STORAGE_CONNECTION_STRING"
                )
            fields.update(accountname=named[1], endpointsuffix=named[2])
        account, key = fields.get("accountname", ""), fields.get("accountkey")
        sas = _secret(fields.get("sharedaccesssignature", "").lstrip("?"), self.credentials)
        if not re.fullmatch(r"[\w-]+", account, re.ASCII) and (
            account or not sas or "blobendpoint" not in fields
        ):
            raise InvalidInput(
                f"No valid account is named for the container {container!r}: set "
                "AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
            )
        scheme = fields.get("defaultendpointsprotocol", "https")
        usual = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
        self.endpoint = _endpoint(
            fields.get("blobendpoint", usual),
            "AZURE_STORAGE_ENDPOINT or AZURE_STORAGE_CONNECTION_STRING",
        )
        self.headers = {"x-ms-version": _AZURE_VERSION}
        self._config: dict[str, Any] = {"account_name": account or "unnamed"}
        if self.anonymous:
            self.signs = False
        elif key:
            self._config.update(credential_type="access_key", account_key=key)
        elif sas:
            self._config.update(credential_type="sas_token", sas_key=sas)
            self.signs, self._query = False, "?" + quote(sas, safe="%&=")
        elif token := _secret(_variable("AZURE_STORAGE_TOKEN"), "AZURE_STORAGE_TOKEN"):
            self._config.update(token=token)

    def _build(self, **options: Any) -> Store:
        from obstore.store import AzureStore

        options.update(self._config, endpoint=self.endpoint, skip_signature=self.anonymous)
        return AzureStore(self.bucket, **options)


def _azure_variables() -> dict[str, str]:
    """Under the names that a connection string has for them."""
    suffixes = {
        "accountname": ("ACCOUNT_NAME", "ACCOUNT"),
        "accountkey": ("ACCOUNT_KEY", "KEY", "ACCESS_KEY"),
        "sharedaccesssignature": ("SAS_TOKEN", "SAS_KEY"),
        "blobendpoint": ("ENDPOINT", "SERVICE_ENDPOINT"),
    }
    return {
        field: value
        for field, ends in suffixes.items()
        if (value := _variable(*(f"AZURE_STORAGE_{end}" for end in ends)))
    }


def _connection_string() -> dict[str, str]:
    parts = filter(str.strip, _variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    pairs = [part.partition("=") for part in parts]
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs if value.strip()}
    if pairs and not (
        all(sign for _, sign, _ in pairs) and {"accountname", "blobendpoint"} & {*fields}
    ):
        raise InvalidInput(
            "AZURE_STORAGE_CONNECTION_STRING is malformed: write it as Name=value pairs between "
            "semicolons, with an AccountName or a BlobEndpoint"
        )
    return fields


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
        # Only enough that one refused page does not restart a listing. `Effort` does the rest.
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
    if bundle := _variable("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        try:
            client["root_certificate"] = Path(bundle).read_bytes()
        except OSError as error:
            raise InvalidInput(
                f"The certificates in {bundle!r} cannot be read ({error.strerror}): correct "
                "AWS_CA_BUNDLE, REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE"
            ) from None
    return options


def _variable(*names: str) -> str:
    """The first that is not empty."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def _flag(name: str) -> bool:
    return _variable(name).lower() in ("1", "true", "on", "yes", "y")


def _secret(text: str, variables: str) -> str:
    """Without the newline that a mounted file often leaves on it."""
    if not re.fullmatch(r"[ -~]*", text := text.strip()):
        raise InvalidInput(f"A credential has a character that none may have: check {variables}")
    return text


def _endpoint(url: str, variables: str) -> str:
    url = url.rstrip("/")
    if url and not ((parts := _ENDPOINT.fullmatch(url)) and 0 < int(parts["port"] or 1) < 1 << 16):
        raise InvalidInput(
            f"The endpoint is not of the form http(s)://HOST[:PORT][/PATH]: correct {variables}"
        )
    return url
