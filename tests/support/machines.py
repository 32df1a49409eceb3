"""The /sys, /dev and /proc of machines that the tests do not have, laid out as Linux does."""

from weightwire.fabric.rdma.nics import ports_for, rdma_ports

NO_GID = ":".join(["0000"] * 8)


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


class Machine:
    """A place is a path under /sys/devices, such as `pci0000:00/0000:00:01.0/0000:01:00.0`."""

    def __init__(self, root):
        self.sysfs, self.dev, self.procfs = root / "sys", root / "dev", root / "proc"
        self.gpus, self._verbs = [], 0

    def pci(self, place, vendor, kind, numa=-1):
        folder = self.sysfs / "devices" / place
        write(folder, vendor=vendor, numa_node=numa, **{"class": kind})
        link(self.sysfs / "bus/pci/devices" / folder.name, folder)
        return folder

    def gpu(self, place, numa=-1, given=True):
        address, minor = self.pci(place, "0x10de", "0x030200", numa).name, len(self.gpus)
        facts = f"Model: \t\t NVIDIA H100\nBus Location: \t {address}\nDevice Minor: \t {minor}\n"
        write(
            self.procfs / "driver/nvidia/gpus" / address, information=facts + "GPU Excluded:\t No"
        )
        if given:
            write(self.dev, **{f"nvidia{minor}": ""})
        self.gpus.append(address.upper())

    def nic(
        self,
        name,
        place,
        numa=-1,
        *,
        rate=400,
        layer="InfiniBand",
        state="4: ACTIVE",
        vendor="0x15b3",
        given=True,
        interface="",
        gid="fe80:0000:0000:0000:0a00:27ff:fe00:0001",
        part_of="",
    ):
        hardware = self.pci(place, vendor, "0x020700", numa)
        device, verbs = hardware / "infiniband" / name, f"uverbs{self._verbs}"
        self._verbs += 1
        port = device / "ports/1"
        write(port, state=state, rate=f"{rate} Gb/sec (4X NDR)", link_layer=layer)
        write(port / "gids", **{"0": NO_GID, "1": gid})
        link(device / "device", hardware)
        link(self.sysfs / "class/infiniband" / name, device)
        write(self.sysfs / "class/infiniband_verbs" / verbs, ibdev=name)
        if given:
            write(self.dev / "infiniband", **{verbs: ""})
        if interface:
            write(hardware / "net" / interface)
            write(port / "gid_attrs/ndevs", **{"0": interface})
        if part_of:
            link(hardware / "physfn", hardware.parent / part_of)

    def left_out(self):
        ports = rdma_ports(self.sysfs, self.dev)
        return {port.device: port.left_out for port in ports if port.left_out}

    def chosen(self, *gpus):
        return [port.device for port in ports_for(gpus, self.sysfs, self.dev, self.procfs)]

    def each(self):
        """What processes that see one GPU each would choose."""
        return [",".join(self.chosen(gpu)) for gpu in self.gpus]


def on_switch(switch, slot, function=0):
    """A device under a root port, a switch's upstream port and one of its downstream ports."""
    bus = 0x10 + 0x1A * switch
    bridges = f"0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0/0000:{bus + 2:02x}:{slot:02x}.0"
    return f"pci0000:{bus:02x}/{bridges}/0000:{bus + 3 + slot:02x}:00.{function}"


def flat(slot):
    return f"pci0000:00/0000:00:{slot:02x}.0"


def eight_by_eight(root, **changes):
    """Four switches with two GPUs and two NICs each. `changes` has options for `nic`, by name."""
    machine = Machine(root)
    machine.pci("pci0000:00/0000:00:1c.0/0000:02:00.0", "0x1a03", "0x030000", 0)  # The console.
    for index in range(8):
        switch, slot, name = index // 2, index % 2, f"mlx5_{index}"
        machine.gpu(on_switch(switch, slot), switch // 2)
        machine.nic(name, on_switch(switch, 2 + slot), switch // 2, **changes.get(name, {}))
    return machine
