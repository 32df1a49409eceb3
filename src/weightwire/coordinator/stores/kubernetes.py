"""Custom resources as a backend. An object's position is its `resourceVersion`.

The store needs exactly this, in a Role of its namespace, and nothing else:

    apiGroups: [weightwire.dev]
    resources: [entries]
    verbs: [get, list, watch, create, update, patch, delete]
"""

import base64
import json
import logging
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.certificates import tls_problem
from weightwire.coordinator.stores.kubernetes_api import api_client
from weightwire.coordinator.stores.mirrored.backend import (
    FORMAT_VERSION,
    PART,
    REQUEST_SECONDS,
    Change,
    Listing,
    Misconfigured,
    check_format,
    role_of,
)
from weightwire.errors import InvalidInput
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

GROUP, VERSION, PLURAL = "weightwire.dev", "v1", "entries"

_ROLE = f"{GROUP}/role"
_MIRRORED = f"{_ROLE}!={PART}"
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_PAGE = 500
_MISSING, _CONFLICT, _EXPIRED, _BUSY = 404, 409, 410, 429
_PAUSES_WHEN_BUSY = (0.1, 0.3, 0.6, 1.0, 2.0)
_RAW = {"_preload_content": False, "_request_timeout": (REQUEST_SECONDS, REQUEST_SECONDS)}


class KubernetesBackend:
    pulse_seconds = 1.0
    max_packed_bytes = 32 << 20  # All of a cluster's etcd has 2 GiB by default.

    def __init__(self, namespace: str) -> None:
        if not re.fullmatch("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", namespace):
            raise InvalidInput(
                "The store's namespace is not valid: write kubernetes://NAMESPACE, with up to 63 "
                "lower-case letters, digits and dashes"
            )
        self._clients = whole, metadata = api_client(), api_client()
        metadata.set_default_header("Accept", _ONLY_METADATA)
        library, self._http = map(import_module, ("kubernetes.client", "urllib3.exceptions"))
        self._api, self._metadata_api = map(library.CustomObjectsApi, self._clients)
        self._api_error = library.ApiException
        self._config_error = import_module("kubernetes.config").ConfigException
        self._namespace, self._scope = namespace, (GROUP, VERSION, namespace, PLURAL)
        self._place = f"Kubernetes at {re.sub('//.*@', '//', whole.configuration.host)}"
        self._position: int | None = None
        self._has_rights = False

    def follow(self) -> Generator[Listing | Change | None, None, None]:
        if self._position is None:
            pages = list(self._pages(self._api, _MIRRORED))
            self._check_rights()
            with self._explained():
                objects = [self._change(item) for page in pages for item in page["items"]]
                self._position = int(pages[0]["metadata"]["resourceVersion"])
            yield Listing(objects, self._position)
        start = self._position
        with self._explained():
            try:
                yield from self._watch()
            except self._api_error as error:
                if error.status:
                    self._position = None
                if error.status != _EXPIRED:
                    raise
            except self._http.ReadTimeoutError:
                if self._position == start:  # So it is after etcd is restored from a backup.
                    self._position = None
                raise

    def write(self, name: str, data: bytes | None, over: int | None) -> bool:
        api, condition = self._api, {"resourceVersion": str(over)} if over else {}
        if data is None:
            options = {"preconditions": condition}
            return self._try(api.delete_namespaced_custom_object, name, body=options) is not None
        body = {
            "apiVersion": f"{GROUP}/{VERSION}",
            "kind": "Entry",
            "metadata": {"name": name, "labels": {_ROLE: role_of(name)}, **condition},
            "spec": {"format": FORMAT_VERSION, "data": base64.b64encode(data).decode()},
        }
        if over:
            return self._try(api.replace_namespaced_custom_object, name, body) is not None
        if over is None and self._try(api.patch_namespaced_custom_object, name, body) is not None:
            return True
        created = self._try(api.create_namespaced_custom_object, body, unless=(_CONFLICT,))
        return created is not None

    def read_part(self, name: str) -> bytes | None:
        found = self._try(self._api.get_namespaced_custom_object, name)
        with self._explained():
            return None if found is None else self._change(json.loads(found)).data

    def list_parts(self) -> Sequence[str]:
        pages = self._pages(self._metadata_api, f"{_ROLE}={PART}")
        return [item["metadata"]["name"] for page in pages for item in page["items"] or ()]

    def now(self) -> float:
        return time.time()

    def close(self) -> None:
        for client in self._clients:
            client.rest_client.pool_manager.clear()

    def _check_rights(self) -> None:
        """The verbs that opening does not need, on an object that never exists."""
        if not self._has_rights:
            self.read_part(nothing := f"{PART}-none")
            self.write(nothing, b"", 1)
            self.write(nothing, None, 1)
            self._has_rights = True

    def _watch(self) -> Iterator[Change | None]:
        """This coordinator's own pulses keep it from being silent."""
        response = self._request(
            self._api.list_namespaced_custom_object,
            watch=True,
            label_selector=_MIRRORED,
            resource_version=str(self._position),
        )
        try:
            yield None
            rest = b""
            for chunk in response.stream(1 << 20):
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        code, why = (event["object"].get(part) for part in ("code", "message"))
                        log.info("The store's watch has ended with status %r (%r)", code, why)
                        self._position = None
                        return
                    change = self._change(event["object"], is_gone=event["type"] == "DELETED")
                    self._position = change.position
                    yield change
        finally:
            response.close()

    def _pages(self, api: Any, selector: str) -> Iterator[Any]:
        after: dict[str, str] = {}
        while True:
            options = {"label_selector": selector, "limit": _PAGE, **after}
            with self._explained():
                page = json.loads(self._request(api.list_namespaced_custom_object, **options).data)
                after = {"_continue": page["metadata"].get("continue")}
            yield page
            if not after["_continue"]:
                return

    def _change(self, item: Any, *, is_gone: bool = False) -> Change:
        name, position = item["metadata"]["name"], int(item["metadata"]["resourceVersion"])
        if is_gone:
            return Change(name, position, None)
        try:
            check_format(item["spec"]["format"], f"The namespace {self._namespace!r}")
        except Misconfigured:
            self._position = None  # A listing will show when it has gone.
            raise
        with suppress(ValueError):
            return Change(name, position, base64.b64decode(item["spec"].get("data", "")))
        return Change(name, position, b"")

    def _try(
        self,
        method: Callable[..., Any],
        *arguments: object,
        unless: Sequence[int] = (_MISSING, _CONFLICT),
        **options: object,
    ) -> bytes | None:
        with self._explained():
            try:
                return bytes(self._request(method, *arguments, **options).data)
            except self._api_error as error:
                if error.status not in unless:
                    raise
        return None

    def _request(self, method: Callable[..., Any], *arguments: object, **options: object) -> Any:
        """A request that a busy server turned away has had no effect, so it may be sent again."""
        send = partial(method, *self._scope, *arguments, **options, **_RAW)
        for pause in _PAUSES_WHEN_BUSY:
            try:
                return send()
            except self._api_error as error:
                if error.status != _BUSY:
                    raise
            time.sleep(pause)
        return send()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._api_error as error:
            if error.status:
                raise self._refusal(error.status, error.body) from None
            raise self._outage(str(error.reason)) from None
        except (self._http.HTTPError, OSError) as error:
            raise self._outage(str(error)) from None
        except self._config_error as error:
            raise Misconfigured(f"its credentials cannot be read again ({error})") from None
        except (ValueError, LookupError, TypeError):
            raise StoreError(f"{self._place} gave an answer that is not an API server's") from None

    def _outage(self, text: str) -> StoreError:
        if problem := tls_problem(text):
            return Misconfigured(f"{self._place} {problem}: check it, and the kubeconfig")
        found = re.search(r"\[Errno -?\d+\] ([\w ]+)", text)
        cause = "no reply" if "timed out" in text else found[1] if found else "connection lost"
        return StoreError(f"{self._place} cannot be reached ({cause}): check its API server")

    def _refusal(self, status: int, body: str | bytes | None) -> StoreError:
        said, place = f"status {status}", self._place
        with suppress(ValueError, LookupError, TypeError):
            said = printable(json.loads(body or "")["message"])
        if status == 401:
            return Misconfigured(f"{place} refused the credentials: check the token or kubeconfig")
        if status == 403:
            return Misconfigured(
                f"{place} refused ({said}): allow get, list, watch, create, update, patch and "
                f"delete on {PLURAL}.{GROUP} in the namespace {self._namespace!r}"
            )
        if status == _MISSING and said.startswith("namespaces"):
            return Misconfigured(f"{place} has no namespace {self._namespace!r}: create it")
        if status == _MISSING:
            return Misconfigured(
                f"{place} does not know {PLURAL}.{GROUP}: install the Helm chart, or run "
                "`kubectl apply -f deploy/helm/weightwire/crds`"
            )
        return StoreError(f"{place} failed ({said})")
