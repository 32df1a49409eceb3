"""The record under which weightwire clients share what they have read from stock peers."""

import xxhash

from weightwire.layout.manifest import Manifest
from weightwire.protocol.coordinator_pb2 import Name, Record


def fingerprint(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def outside_record(name: Name, catalog: Manifest, checked: bool, *facts: object) -> Record:
    """`facts` tell these bytes from all others that may ever have the name."""
    content = f"outside:{fingerprint(catalog.digest, checked, *facts)}"
    return Record(name=name, content=content, nbytes=catalog.nbytes, unchecked=not checked)
