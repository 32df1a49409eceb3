import pytest

from weightwire.fabric import topology
from weightwire.fabric.topology import distance, find_place
from weightwire.settings import LEVELS, Settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    topology._warn_once.cache_clear()
    monkeypatch.setenv("DYN_TOPOLOGY_MOUNT_PATH", str(tmp_path))
    (tmp_path / "zone").write_text("from the folder\n")
    return tmp_path


def place(**settings):
    return find_place(Settings.gather(settings))


@pytest.mark.parametrize(
    "given",
    [
        "rack=r3,host=n7",
        " Rack = r3 , host=n7 ,\n",
        '{"rack": " r3 ", "host": "n7", "zone": "", "block": null}',
        {"host": "n7", "rack": "r3"},
    ],
)
def test_the_setting_is_pairs_or_json_and_beats_the_folder(given, monkeypatch):
    assert place(topology=given) == {"rack": "r3", "host": "n7"}
    if isinstance(given, str):
        monkeypatch.setenv("WEIGHTWIRE_TOPOLOGY", given)
        assert place() == {"rack": "r3", "host": "n7"}


def test_a_number_is_a_place_even_if_it_is_zero():
    assert place(topology='{"numa": 0}') == {"numa": "0"}


@pytest.mark.parametrize("bad", ["r3", "{rack: r3}", '["r3"]', '{"rack": ["a"]}', "=r3", "a=\x1b"])
@pytest.mark.parametrize("variable", [False, True])
def test_a_bad_setting_warns_and_falls_back_to_the_folder(bad, variable, monkeypatch, caplog):
    if variable:
        monkeypatch.setenv("WEIGHTWIRE_TOPOLOGY", bad)
    assert place(topology=None if variable else bad) == {"zone": "from the folder"}
    assert "topology" in caplog.text.lower()


def test_the_folder_is_read_as_kubernetes_writes_it(folder, caplog):
    data = folder / "..2026_01_01"
    data.mkdir()
    (data / "rack").write_bytes("\ufeff r3\r\n".encode())
    (folder / "..data").symlink_to(data.name)
    (folder / "rack").symlink_to("..data/rack")
    (folder / ".host").write_text("hidden")
    (folder / "block").write_text("\n")
    (folder / "host").symlink_to("..data/gone")
    (folder / "region").mkdir()
    assert place() == {"zone": "from the folder", "rack": "r3"}
    assert not caplog.text


def test_the_default_folder_is_dynamos_and_may_be_absent(folder, monkeypatch, caplog):
    assert topology._FOLDER == "/etc/dynamo/topology"
    monkeypatch.delenv("DYN_TOPOLOGY_MOUNT_PATH")
    monkeypatch.setattr(topology, "_FOLDER", str(folder))
    assert place() == {"zone": "from the folder"}
    monkeypatch.setattr(topology, "_FOLDER", str(folder / "absent"))
    assert (place(), caplog.text) == ({}, "")


def test_an_unknown_level_warns_once_unless_the_order_names_it(caplog):
    for _ in range(3):
        assert place(topology="pod=p1,rack=r1") == {"rack": "r1"}
    assert caplog.text.count("'pod'") == 1
    assert place(topology="pod=p1", topology_levels="pod, rack") == {"pod": "p1"}


def apart(ours, theirs, levels=LEVELS, same_machine=False):
    ours, theirs = (Settings.gather({"topology": text}).topology for text in (ours, theirs))
    return distance(ours, theirs, levels, same_machine)


def test_each_level_that_differs_is_further_than_the_one_below():
    ours = dict.fromkeys(LEVELS, "a")
    assert LEVELS == ("region", "zone", "datacenter", "block", "rack", "host", "numa")
    assert [apart(ours, ours | {level: "b"}) for level in LEVELS] == [7, 6, 5, 4, 3, 2, 1]
    assert apart(ours, ours) == 0


def test_the_order_can_be_set():
    ours, theirs = "zone=a,rack=1", "zone=b,rack=1"
    assert apart(ours, theirs, ("rack", "zone")) < apart(ours, theirs, ("zone", "rack"))


@pytest.mark.parametrize(("ours", "theirs"), [("zone=z,", ""), ("", "zone=z,")])
def test_a_broad_level_on_one_side_does_not_split_a_rack(ours, theirs):
    assert apart(ours + "rack=r1", theirs + "rack=r1") == apart("rack=r1", "rack=r1") == 1
    assert apart(ours + "rack=r1", theirs + "rack=r2") > 1


def test_racks_of_one_name_in_two_zones_are_two_racks():
    assert apart("zone=a,rack=r1", "zone=b,rack=r1") == apart("zone=a,rack=r1", "zone=b,rack=r2")


@pytest.mark.parametrize("levels", [LEVELS, ("rack", "numa")])
@pytest.mark.parametrize("rack", ["", "rack=r1,"])
def test_numa_alone_makes_no_neighbours(levels, rack):
    same, other = (apart(f"{rack}numa=0", f"{rack}numa={n}", levels) for n in (0, 1))
    assert same == other == 2
    on_one_machine = [apart("numa=0", f"numa={n}", levels, same_machine=True) for n in (0, 1)]
    assert on_one_machine == [0, 1]


def test_one_kernel_is_one_host_unless_both_say_otherwise():
    assert apart("", "", same_machine=True) == apart("host=a", "", same_machine=True) == 0
    assert apart("", "") == apart("host=a", "host=b", same_machine=True) == 1
    assert apart("rack=1", "rack=2", same_machine=True) == 2
