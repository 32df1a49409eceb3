"""S3, and the stores that speak its protocol."""

import re
from collections.abc import Hashable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

from weightwire.errors import InvalidInput, Unauthorized
from weightwire.storage.objects.clouds.base import Cloud, Store
from weightwire.storage.objects.clouds.variables import endpoint_in, flag, secret_in, variable

if TYPE_CHECKING:
    from botocore.credentials import ReadOnlyCredentials

_KEYS_LIFE = timedelta(minutes=6)  # obstore asks again once five minutes are left.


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
        self._hosted = flag("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") or flag("AWS_S3_EXPRESS")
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
        self._custom = endpoint_in(
            variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            or services.get("s3", {}).get("endpoint_url")
            or profile.get("endpoint_url", ""),
            "AWS_ENDPOINT_URL",
        )
        region = variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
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
        return [secret_in(part or "", self.credentials) for part in (self._keys() or ("",) * 3)[:3]]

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
