"""Where the real components are, and what happens when one is missing."""

import os
import pwd
from dataclasses import dataclass, field
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
STATE = Path(os.environ.get("LAB_DIR", "/var/tmp/openchia-lab"))
CLIENTS = STATE / "clients"
IMAGE = "lab.invalid/full:1"
IS_ROOT = os.geteuid() == 0


def need(present, what):
    """In CI a missing back end is a failure. Elsewhere it is reported as skipped."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is missing; tests/run sets it up")


@dataclass
class Launcher:
    name: str
    executor: str
    user: object = None
    env: dict = field(default_factory=dict)

    @property
    def is_container(self):
        return self.executor == "container"


def ordinary_user():
    if not IS_ROOT:
        return None
    need("LAB_USER" in os.environ, "the lab's ordinary user")
    return pwd.getpwnam(os.environ["LAB_USER"])


def launcher(name):
    if name == "native":
        return Launcher(name, "native")
    if name == "native-user":
        return Launcher(name, "native", ordinary_user())
    if name == "systemd-root":
        need(IS_ROOT and Path("/run/dbus/system_bus_socket").exists(), "the system's manager")
        return Launcher(name, "systemd")
    if name == "systemd":
        folder = os.environ.get("LAB_XDG_RUNTIME_DIR") or os.environ.get("XDG_RUNTIME_DIR", "")
        need(Path(folder, "bus").exists(), "a systemd user manager")
        return Launcher(name, "systemd", ordinary_user(), {"XDG_RUNTIME_DIR": folder})
    address = os.environ.get(f"LAB_{name.upper()}")
    need(address, name)
    return Launcher(name, "container", env={"DOCKER_HOST": address, "OPENCHIA_CONTAINER_IMAGE": IMAGE})


LAUNCHERS = os.environ.get("LAB_LAUNCHERS", "native,native-user,systemd,docker,podman").split(",")
# Emulated machines are slow, and every wait is scaled by this.
SLOWNESS = float(os.environ.get("LAB_SLOWNESS", "1"))
