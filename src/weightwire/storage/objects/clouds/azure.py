"""Azure Blob Storage."""

import re
from typing import Any
from urllib.parse import quote

from weightwire.errors import InvalidInput
from weightwire.storage.objects.clouds.base import Cloud, Store
from weightwire.storage.objects.clouds.variables import endpoint_in, secret_in, variable

_AZURE_HOST = re.compile(
    r"([a-z0-9]+)\.(?:dfs|blob)\.(core\.(?:windows\.net|usgovcloudapi\.net|chinacloudapi\.cn))"
)
_AZURE_VERSION = "2023-11-03"  # Without one, an anonymous read is answered as in 2009.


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
        sas = secret_in(fields.get("sharedaccesssignature", "").lstrip("?"), self.credentials)
        if not re.fullmatch(r"[\w-]+", account, re.ASCII) and (
            account or not sas or "blobendpoint" not in fields
        ):
            raise InvalidInput(
                f"No valid account is named for the container {container!r}: set "
                "AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
            )
        scheme = fields.get("defaultendpointsprotocol", "https")
        usual = f"{scheme}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
        self.endpoint = endpoint_in(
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
        elif token := secret_in(variable("AZURE_STORAGE_TOKEN"), "AZURE_STORAGE_TOKEN"):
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
        if (value := variable(*(f"AZURE_STORAGE_{end}" for end in ends)))
    }


def _connection_string() -> dict[str, str]:
    parts = filter(str.strip, variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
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
