"""Addresses, settings, and the variables of ModelExpress."""

import dataclasses
import os
from contextlib import suppress

from tests.reliability.fuzz.base import Target, each, target, variables
from tests.support.variables import USERS
from weightwire import addresses, aliases
from weightwire.aliases import server
from weightwire.errors import InvalidInput
from weightwire.settings import Settings, choose

_VALUES = {
    "server": "a:1,[::1]:2",
    "host": "node.example",
    "port": "9000-9015",
    "name": "worker 1",
    "transport": "TCP",
    "timeout": "1.5e2",
    "max_upload_rate": "1.5 GB/s",
    "topology": '{"rack": "r3", "numa": 0}',
    "topology_levels": "zone, rack",
    "load_metrics_url": "http://localhost:8000/metrics",
    "buffer_bytes": "256MiB",
    "staging_device": "cuda:1",
    "storage_connections": "16",
    "cache_dir": "~/cache",
    "compile_caches": "torch,triton",
    "token": "old\nnew",
    "insecure": "yes",
    "origins": "hf://org/*,s3://bucket/*",
}


@target
def address():
    def check(data):
        parsed = addresses.parse_address(os.fsdecode(data))
        assert addresses.parse_address(str(parsed)) == parsed and 0 <= parsed.port < 65536
        assert str(parsed).isprintable() and parsed.host.encode("idna")  # As `socket` does.
        addresses.is_private_to_host(str(parsed)), addresses.is_wildcard(parsed.host)

    texts = ["localhost:8001", "a-b.c_d.:1", "10.0.0.1:0", "[::ffff:1.2.3.4]:9", "fe80::1%eth0:9"]

    def checked(data):
        try:
            check(data)
        except UnicodeError as error:  # A `ValueError` too, but not the parser's.
            raise AssertionError from error

    return Target(checked, each(*texts), (ValueError,))


@target
def settings():
    # That one is read as it is parsed, and `access_rules` has its contents.
    names = [field.name for field in dataclasses.fields(Settings) if field.name != "token_file"]

    def check(data):
        """Each text goes to every setting. As a variable, it may only warn."""
        with variables(**{f"WEIGHTWIRE_{name.upper()}": data for name in names}):
            chosen = choose({})
        repr(Settings(**chosen.values))
        refused = [name for name in names if name not in chosen.values and name != "topology"]
        if refused and b"\0" not in data:
            name = refused[len(data) % len(refused)]
            with suppress(InvalidInput):
                choose({name: os.fsdecode(data)})
                raise AssertionError(f"{name} takes as an argument what it ignores as a variable")

    return Target(check, each(*_VALUES.values()), ())


@target
def stock_variables():
    names = [name for name in USERS if name != "MX_AUTH_TOKEN_PATH"]

    def check(*values):
        with variables(**dict(zip(names, values, strict=True))):
            Settings.gather({}), aliases.peer_defaults(), list(map(aliases.value_of, names))
            server.http_address(str(server.listen_address(addresses.Address("localhost", 1))))
            server.check_promises(has_cache_limit=False), server.store_url()
            server.enforced_accounts()

    seeds = [USERS, USERS | {"MX_METADATA_BACKEND": "redis"}]
    return Target(check, [[seed[name].encode() for name in names] for seed in seeds])
