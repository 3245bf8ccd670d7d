"""Where the real components are, and what happens when one is missing."""

import functools
import os
import pwd
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from . import cluster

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
    config: dict = field(default_factory=dict)
    namespace: object = None

    @property
    def takes_an_image(self):
        return self.executor in ("container", "kubernetes")

    @property
    def is_container(self):
        return self.executor == "container"


def ordinary_user():
    if not IS_ROOT:
        return None
    need("LAB_USER" in os.environ, "the lab's ordinary user")
    return pwd.getpwnam(os.environ["LAB_USER"])


def in_namespace(namespace, **settings):
    env = {"KUBECONFIG": str(namespace.kubeconfig), "OPENCHIA_CONTAINER_IMAGE": IMAGE}
    return Launcher("kubernetes", "kubernetes", None, env, {"kubernetes": settings} if settings else {}, namespace)


def new_namespace(folder, *arguments, **options):
    need("LAB_KUBECONFIG" in os.environ, "the cluster")
    return cluster.Namespace(folder, *arguments, **options)


shared_namespace = functools.cache(new_namespace)


def launcher(name, folder=None):
    if name == "kubernetes":
        return in_namespace(shared_namespace(folder, "baseline"))
    if name == "kubernetes-restricted":
        return replace(in_namespace(shared_namespace(folder, "restricted"), seccomp_profile="openchia.json"), name=name)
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


# A pod takes a second of CPU time, so the table runs in a baseline namespace, `kubernetes`, only when that is named.
USUAL_LAUNCHERS = "native,native-user,systemd,docker,podman,kubernetes-restricted"
LAUNCHERS = os.environ.get("LAB_LAUNCHERS", USUAL_LAUNCHERS).split(",")
# Emulated machines are slow, and every wait is scaled by this.
SLOWNESS = float(os.environ.get("LAB_SLOWNESS", "1"))
