"""One QEMU process: its command line and its lifetime."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .build import Lab

_AGENT = Path(__file__).resolve().with_name("agent.py")
_STOP_TIMEOUT = 60.0


@dataclass(frozen=True)
class Machine:
    """What to boot."""

    lab: Lab
    number: int
    memory_mib: int
    cpus: int
    shared: Path
    console: Path
    link: socket.socket | None  # One end of the socket pair that is the cable to the other guest.

    @property
    def name(self) -> str:
        return f"guest{self.number}"

    @property
    def address(self) -> str:
        return f"10.77.0.{self.number}"


class Qemu:
    """Starts the machine, with `control` as the serial port that the agent listens on."""

    def __init__(self, machine: Machine, control: socket.socket) -> None:
        # The kernel sends the parent-death signal when the spawning *thread* ends, so QEMU gets
        # a thread that lives as long as it should.
        self._parent = ThreadPoolExecutor(1, thread_name_prefix=f"{machine.name}-parent")
        with machine.console.open("wb") as console:
            self._process = self._parent.submit(
                subprocess.Popen,
                ["setpriv", "--pdeathsig", "KILL", *_command(machine, control)],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[end.fileno() for end in (control, machine.link) if end],
                start_new_session=True,  # Ctrl-C is for the tests, which then stop the guests.
            ).result(_STOP_TIMEOUT)

    def stop(self) -> None:
        """Pull the plug: a guest has no disk to flush."""
        self._process.kill()
        self._process.wait(_STOP_TIMEOUT)
        self._parent.shutdown()


def _command(machine: Machine, control: socket.socket) -> list[str]:
    shared = str(machine.shared).replace(",", ",,")
    # Only root can give a file to the guest's user who made it. Otherwise QEMU has to record the
    # owner on the side, or that user could not write the file a second time.
    owners = "none" if os.geteuid() == 0 else "mapped-file"
    options = [
        # Never KVM: in a nested virtual machine /dev/kvm can open and the guest then freeze,
        # and QEMU falls back to emulation only when the open fails.
        ("-accel", "tcg,thread=multi"),
        # The oldest CPU that numpy's wheels accept, since emulated AVX is slower than none.
        # RDRAND seeds the kernel's random numbers, and so the boot id, without a wait.
        ("-cpu", "Nehalem,+rdrand"),
        ("-smp", str(machine.cpus)),
        ("-m", f"{machine.memory_mib}M"),
        ("-display", "none"),
        ("-serial", "stdio"),
        ("-kernel", str(machine.lab.kernel)),
        ("-initrd", str(machine.lab.initramfs)),
        ("-append", _kernel_arguments(machine)),
        ("-virtfs", "local,mount_tag=host,path=/,security_model=none,readonly=on,multidevs=remap"),
        ("-virtfs", f"local,mount_tag=shared,path={shared},security_model={owners}"),
        ("-chardev", f"socket,id=control,fd={control.fileno()}"),
        ("-device", "virtio-serial-pci,max_ports=2"),
        ("-device", "virtserialport,chardev=control"),
    ]
    if machine.link is not None:
        mac = f"52:54:00:00:00:{machine.number:02x}"
        options += [
            ("-netdev", f"socket,id=link,fd={machine.link.fileno()}"),
            ("-device", f"virtio-net-pci,netdev=link,mac={mac},romfile="),
        ]
    words = [word for option in options for word in option]
    return ["qemu-system-x86_64", "-nodefaults", "-no-user-config", "-no-reboot", *words]


def _kernel_arguments(machine: Machine) -> str:
    for_init = {
        "LAB_NAME": machine.name,
        "LAB_ADDRESS": machine.address,
        "LAB_SHARED": machine.shared,
        "LAB_PYTHON": sys.executable,
        "LAB_AGENT": _AGENT,
    }
    return " ".join(
        [
            "console=ttyS0 quiet panic=-1",
            # A starved emulator can fail the kernel's timer check, which is a panic.
            "no_timer_check",
            # Hardening and self-tests only cost time in a throwaway guest.
            "mitigations=off init_on_alloc=0 cryptomgr.notests",
            *(f'{name}="{value}"' for name, value in for_init.items()),
        ]
    )
