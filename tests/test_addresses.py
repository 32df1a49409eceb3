import pytest

from weightwire.addresses import parse_address


@pytest.mark.parametrize("zone", ["eth0", "bond0.100", "7"])
def test_an_ipv6_address_may_name_its_interface(zone):
    assert parse_address(f"[fe80::1%{zone}]:80") == (f"fe80::1%{zone}", 80)


@pytest.mark.parametrize("zone", ["a\nb", "a..b", "x" * 64, "\udcff", "a]:1,[b"])
def test_what_no_interface_is_called_is_refused(zone):
    with pytest.raises(ValueError, match="expected HOST:PORT"):
        parse_address(f"[fe80::1%{zone}]:80")
