"""Google Cloud Storage."""

from typing import Any

from weightwire.storage.objects.clouds.base import Cloud, Store
from weightwire.storage.objects.clouds.variables import endpoint_in, secret_in, variable


class Google(Cloud):
    credentials = "GOOGLE_APPLICATION_CREDENTIALS"
    settings = "GOOGLE_BASE_URL and STORAGE_EMULATOR_HOST"
    anonymous_variable = "GOOGLE_SKIP_SIGNATURE"

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        if emulator := variable("STORAGE_EMULATOR_HOST"):
            self.anonymous = True  # As in Google's own clients: an emulator gets no credential.
            emulator = emulator if "://" in emulator else f"http://{emulator}"
        self.endpoint = (
            endpoint_in(emulator, "STORAGE_EMULATOR_HOST")
            or endpoint_in(variable("GOOGLE_BASE_URL"), "GOOGLE_BASE_URL")
            or "https://storage.googleapis.com"
        )
        self._token = secret_in(variable("GOOGLE_BEARER_TOKEN"), "GOOGLE_BEARER_TOKEN")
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
