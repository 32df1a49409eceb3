"""Authorities and certificates in files, and the settings that name them."""

import itertools
import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

NAME = "weightwire.test"
LOOPBACK = ("localhost", "127.0.0.1", "::1")

_numbers = itertools.count()


class Authority:
    def __init__(self, folder: Path) -> None:
        import trustme  # A GPU machine may lack it, and still collects these tests.

        self._ca, self._folder = trustme.CA(), folder
        self.path = str(folder / f"ca-{next(_numbers)}.pem")
        self._ca.cert_pem.write_to_path(self.path)

    def issue(
        self, *names: str, days: tuple[float, float] = (-1, 90), over: dict[str, str] | None = None
    ) -> dict[str, str]:
        """`tls_cert` and `tls_key`, for loopback and `NAME` by default. `days` count from now.

        With `over`, it renews the files of those settings in place.
        """
        start, end = (datetime.now(UTC) + timedelta(days=count) for count in days)
        leaf = self._ca.issue_cert(*(names or (NAME, *LOOPBACK)), not_before=start, not_after=end)
        stem = self._folder / f"leaf-{next(_numbers)}"
        paths = over or {"tls_cert": f"{stem}.crt", "tls_key": f"{stem}.key"}
        chain = b"".join(blob.bytes() for blob in leaf.cert_chain_pems)
        for name, data in (("tls_cert", chain), ("tls_key", leaf.private_key_pem.bytes())):
            Path(f"{stem}.new").write_bytes(data)
            os.replace(f"{stem}.new", paths[name])
        return {name: paths[name] for name in ("tls_cert", "tls_key")}

    def settings(
        self, *names: str, mutual: bool = False, days: tuple[float, float] = (-1, 90)
    ) -> dict[str, str]:
        """For `connect` or `serve`, with a new certificate."""
        clients = {"tls_client_ca": self.path} if mutual else {}
        return {"tls_ca": self.path, **self.issue(*names, days=days), **clients}

    def client_context(self, *, certified: bool = False) -> ssl.SSLContext:
        """For a client that is not weightwire, such as `urlopen`."""
        context = ssl.create_default_context(cafile=self.path)
        if certified:
            context.load_cert_chain(*self.issue().values())
        return context


def as_variables(settings: dict[str, str]) -> dict[str, str]:
    return {f"WEIGHTWIRE_{name.upper()}": value for name, value in settings.items()}
