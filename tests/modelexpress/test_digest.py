import random

from weightwire.modelexpress.protocol.digest import ROW_BYTES, ShardDigest


def digest_of(*parts):
    digest = ShardDigest()
    for part in parts:
        digest.update(memoryview(part))
    return digest.hexdigest()


def test_a_known_value():
    assert digest_of(bytes(i % 251 for i in range(5003))) == "45c65e3fb15a834ca472360afe812469"


def test_it_is_the_stock_clients_however_the_bytes_arrive(stock_peers):
    (peer,), rng = stock_peers(None), random.Random(0)
    for size in 1, 3, 4, 7, 4095, 4096, 4097, 4100, 8192, *rng.choices(range(40_000), k=10):
        for data in rng.randbytes(size), b"\x80" * size:
            cut = ROW_BYTES * rng.randint(0, (size - 1) // ROW_BYTES)
            assert digest_of(data[:cut], data[cut:]) == peer.call("digest", data.hex()), size
