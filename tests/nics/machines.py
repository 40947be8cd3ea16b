"""Made-up sysfs trees, in the shapes of common GPU hosts."""

from pathlib import Path

CORES = (0xFFFF, 0xFFFF << 16)  # of each socket


class Machine:
    def __init__(self, root):
        self.root, self.gpus, self.nics = Path(root), [], {}
        (self.root / "class/infiniband").mkdir(parents=True)
        (self.root / "bus/pci/devices").mkdir(parents=True)

    def gpu(self, path, node):
        self.gpus.append(self._pci(path, node, vendor="0x10de", kind="0x030200").name)

    def nvswitch(self, path):
        self._pci(path, 0, vendor="0x10de", kind="0x068000")

    def nic(self, name, path, node, rate=400, link="InfiniBand", **more):
        device = self._pci(path, node, vendor="0x15b3", kind="0x020700")
        if "vpd" in more:
            (device / "vpd").write_bytes(more["vpd"])
        if "driver" in more:
            (device / "driver").symlink_to(self.root / "bus/pci/drivers" / more["driver"])
        folder = self.root / "class/infiniband" / name
        for port in range(1, more.get("ports", 1) + 1):
            (folder / f"ports/{port}").mkdir(parents=True)
            _write(folder / f"ports/{port}", link_layer=link)
            self.set_link(name, rate, port)
        _write(folder, node_type=more.get("node_type", "1: CA"))
        (folder / "device").symlink_to(device)

    def set_link(self, name, rate, port=1):
        """A rate of None takes it down."""
        self.nics[name] = rate
        state = "4: ACTIVE" if rate else "1: DOWN"
        folder = self.root / f"class/infiniband/{name}/ports/{port}"
        _write(folder, state=state, rate=f"{rate or 10} Gb/sec (4X NDR)")

    def _pci(self, path, node, vendor, kind):
        device = self.root / "devices" / path
        device.mkdir(parents=True)
        cores = f"00000000,{CORES[node] if node >= 0 else sum(CORES):08x}"
        _write(device, numa_node=node, vendor=vendor, local_cpus=cores, **{"class": kind})
        (self.root / "bus/pci/devices" / device.name).symlink_to(device)
        return device


def _write(folder, **files):
    for name, text in files.items():
        (folder / name).write_text(f"{text}\n")


def behind_switch(switch, port):
    bus = 0x10 + 0x18 * switch
    upstream = f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.0"
    return f"{upstream}/0000:{bus + 2:02x}:{port:02x}.0/0000:{bus + 3 + port:02x}:00.0"


def at_root(bus, function=0):
    return f"pci0000:{bus:02x}/0000:{bus:02x}:01.0/0000:{bus + 1:02x}:00.{function}"


def hgx(root, link="InfiniBand", first=0):
    """A switch for each GPU and its NIC."""
    machine = Machine(root)
    machine.nvswitch(at_root(0xFC))
    for index in range(8):
        machine.gpu(behind_switch(index, 0), index // 4)
        machine.nic(f"mlx5_{first + index}", behind_switch(index, 1), index // 4, link=link)
    return machine


def hgx_with_storage(root):
    """Two of the switches also have an Ethernet NIC, and a third has a slower InfiniBand one."""
    machine = hgx(root, first=3)
    machine.nic("mlx5_0", behind_switch(0, 2), 0, link="Ethernet")
    machine.nic("mlx5_1", behind_switch(4, 2), 1, rate=100, link="Ethernet")
    machine.nic("mlx5_2", behind_switch(1, 2), 0, rate=200)
    return machine


def b200(root, link, as_root):
    """The NVSwitches' four management ports come first, and are InfiniBand on any fabric."""
    machine = hgx(root, link, first=4)
    mark = {"vpd": b"\x90VA\x20MLX:MN=MLNX:SMDL=SW_MNG"} if as_root else {}
    for function in range(4):
        machine.nic(f"mlx5_{function}", at_root(0x04, function), 0, rate=100, **mark)
    return machine


def flat(root):
    """A cloud's virtual machine: every device is on a bus of its own, and only the node tells."""
    machine = Machine(root)
    for index in range(8):
        gpu, nic = f"{index + 1:04x}", f"{0x101 + index:04x}"
        machine.gpu(f"vmbus/{gpu}/pci{gpu}:00/{gpu}:00:00.0", index // 4)
        machine.nic(f"mlx5_{index}", f"vmbus/{nic}/pci{nic}:00/{nic}:00:00.0", index // 4)
    return machine


def in_pairs(root):
    """Two GPUs and two NICs on each switch."""
    machine = Machine(root)
    for index in range(8):
        switch, port = divmod(index, 2)
        machine.gpu(behind_switch(switch, port), index // 4)
        machine.nic(f"mlx5_{index}", behind_switch(switch, 2 + port), index // 4, rate=200)
    return machine


def without_gpus(root, *rates):
    machine = Machine(root)
    for index, rate in enumerate(rates):
        machine.nic(f"mlx5_{index}", at_root(0x10 + 2 * index), -1, rate=rate)
    return machine
