"""The steps that make a Python layer. Each runs in a sandbox of its own, and reads its job from stdin.

`resolve` and `fetch` reach the registries, and run pip so that it can start no process and so no
package code. `build` and `install` run that code, and reach nothing.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from html.parser import HTMLParser
from pathlib import Path
from typing import Any, Callable
from urllib.parse import unquote, urljoin, urlsplit

Job = dict[str, Any]

MADE = Path("/out/made")
TOOLS = MADE / "tools"
PLACE = "/layers/python"
SOURCE_ENDINGS = (".tar.gz", ".zip", ".tgz", ".tar.bz2", ".tar.xz", ".tar")
MET_A_SOURCE = 75


def find_pip() -> None:
    """A venv made by uv has no pip, and its base installation has the wheel."""
    wheels = Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"), Path("/usr/share/python-wheels")
    sys.path += [str(wheel) for folder in wheels for wheel in folder.glob("pip-*.whl")]
    try:
        __import__("pip")
    except ImportError:
        sys.exit(f"{sys.executable} has no pip: install it (python3-pip on Debian), or use an image that has it")


def be_pip(is_guarded: bool) -> None:
    """Guarded, it hands over a source distribution at the moment when it would have run its code."""
    sources: list[str] = []

    def guard(event: str, arguments: tuple[Any, ...]) -> None:
        if (
            event == "open"
            and str(arguments[0]).endswith(SOURCE_ENDINGS)
            and str(arguments[0]).startswith(("/tmp/", "/out/"))
        ):
            sources.append(str(arguments[0]))
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system"):
            if not sources:
                raise PermissionError("no process starts while the registries are in reach")
            if Path(sources[-1]).parent != MADE:
                shutil.copy(sources[-1], MADE)
            sys.stdout.flush()
            os._exit(MET_A_SOURCE)

    if is_guarded:
        sys.addaudithook(guard)
    find_pip()
    sys.argv[:2] = ["pip"]
    runpy.run_module("pip", run_name="__main__")


def pip(job: Job, *words: str | Path, may_fail: bool = False) -> int:
    urls = job.get("registries", [])
    options = ["--no-cache-dir", "--disable-pip-version-check", "--no-input", "--progress-bar=off", "--retries=2"]
    options += [f"--{'extra-' * (index > 0)}index-url={url}" for index, url in enumerate(urls)] or ["--no-index"]
    options += [f"--trusted-host={urlsplit(url).netloc}" for url in urls if url.startswith("http:")]
    command = [sys.executable, "-I", "-u", __file__, "guarded-pip" if urls else "pip", *words, *options]
    # An image's own settings would name other places.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment |= {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_CERT": os.environ["SSL_CERT_FILE"],
        "PIP_ROOT_USER_ACTION": "ignore",
    }
    code = subprocess.run(command, env=environment, cwd="/tmp").returncode
    if code not in (0, MET_A_SOURCE) and not may_fail:
        sys.exit(code)
    return code


def listing(name: str, lines: list[str]) -> Path:
    path = Path("/tmp", name)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def sources_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.name.endswith(SOURCE_ENDINGS))


def inputs() -> list[Path]:
    return sorted(Path("/inputs").iterdir())


def sha256(content: bytes) -> str:
    return "sha256:" + hashlib.sha256(content).hexdigest()


def pin_of(file_name: str) -> tuple[str, str]:
    """The normalized name and the version of a wheel or a source distribution."""
    if file_name.endswith(".whl"):
        name, version = file_name.split("-")[:2]
    else:
        name, _, version = re.sub(r"\.(tar(\.\w+)?|zip|tgz)$", "", file_name).rpartition("-")
    return re.sub(r"[-_.]+", "-", name).lower(), version


def fetch_tools(job: Job, source: Path) -> None:
    """What the build back end needs, read from the archive and fetched as wheels."""
    import tarfile
    import zipfile

    is_project = re.compile(r"(\./)?[^/]+/pyproject\.toml").fullmatch
    text = b""
    if source.suffix == ".zip":
        with zipfile.ZipFile(source) as zipped:
            text = next((zipped.read(name) for name in zipped.namelist() if is_project(name)), b"")
    else:
        with tarfile.open(source) as archive:
            file = next(
                (archive.extractfile(entry) for entry in archive if is_project(entry.name) and entry.isfile()), None
            )
            text = file.read() if file else b""
    toml = __import__("tomllib" if sys.version_info >= (3, 11) else "pip._vendor.tomli", fromlist=["loads"])
    tools = toml.loads(text.decode()).get("build-system", {}).get("requires", ["setuptools"])
    if any("setuptools" in tool.lower() for tool in tools):
        tools.append("wheel")
    # The archive's words must not become options.
    if tools and pip(
        job, "download", "--only-binary=:all:", "-d", TOOLS, *(tool for tool in tools if tool[:1].isalnum())
    ):
        sys.exit(f"{source.name} is built with a tool that has no wheel")


class Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attributes: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attributes if (tag, name) == ("a", "href") and value]


def hashes_of(job: Job, name: str, version: str) -> list[str]:
    """Those of every file of the version, so that the lock serves other platforms too."""
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    from pip._vendor.packaging.utils import canonicalize_version

    hashes = set()
    for index in job["registries"]:
        try:
            page = urlopen(Request(f"{index}{name}/", headers={"Accept": "text/html"}))
        except HTTPError:
            continue
        for link in (urlsplit(urljoin(page.url, href)) for href in Links(page.read().decode()).found):
            file = unquote(link.path.rpartition("/")[2])
            if (
                file.endswith((".whl", *SOURCE_ENDINGS))
                and "-" in file
                and canonicalize_version(pin_of(file)[1]) == canonicalize_version(version)
            ):
                is_stated = link.fragment.startswith("sha256=")
                hashes.add(link.fragment.replace("=", ":") if is_stated else sha256(urlopen(link.geturl()).read()))
    return sorted(hashes)


def resolve(job: Job) -> object:
    from concurrent.futures import ThreadPoolExecutor

    words: list[str | Path] = ["download", "-d", MADE, "-r", listing("wanted", job["wanted"])]
    words += ["-c", listing("constraints", job["constraints"]), *(f"--find-links={folder}" for folder in inputs())]
    # Adding one dependency should not move the others.
    code = pip(job, *words, "-c", listing("before", job["before"]), may_fail=True) if job["before"] else 1
    if code not in (0, MET_A_SOURCE):
        code = pip(job, *words)
    if code == MET_A_SOURCE:
        for source in sources_in(MADE):
            fetch_tools(job, source)
        return {}
    # Some indexes state a source's metadata, and then pip never opens it.
    for source in sources_in(MADE):
        fetch_tools(job, source)
    pins = [pin_of(path.name) for path in MADE.iterdir() if path.is_file()]
    with ThreadPoolExecutor(8) as pool:
        return {"pins": dict(pool.map(lambda pin: ("==".join(pin), hashes_of(job, *pin)), pins))}


def chosen(job: Job) -> list[str]:
    """The pins whose markers hold on the target."""
    from pip._vendor.packaging.markers import Marker

    environment = {}
    if target := job.get("foreign"):
        version = target["interpreter"].removeprefix("cpython")
        environment = {
            "platform_machine": target["architecture"],
            "python_version": version,
            "python_full_version": f"{version}.0",
        }
    reached, ahead = set(), [""]
    while ahead:
        for node, marker in job["needs"].get(ahead.pop(), []):
            if node not in reached and (not marker or Marker(marker).evaluate({"extra": "", **environment})):
                reached.add(node)
                ahead.append(node)
    return sorted(reached & job["hashes"].keys())


def for_target(job: Job) -> list[str]:
    if not (target := job.get("foreign")):
        return []
    systems = ["musllinux_1_2", "musllinux_1_1"]
    if target["glibc"]:
        systems = [f"manylinux_2_{minor}" for minor in range(target["glibc"][1], 4, -1)] + ["manylinux2014"]
    version = target["interpreter"].removeprefix("cpython")
    platforms = [f"--platform={system}_{target['architecture']}" for system in systems]
    return ["--only-binary=:all:", "--no-deps", f"--python-version={version}", *platforms]


def fetch(job: Job) -> None:
    left = {pin: job["hashes"][pin] for pin in chosen(job)}
    while left:
        lines = [" --hash=".join([pin, *hashes]) for pin, hashes in left.items()]
        if not pip(
            job,
            "download",
            "--no-deps",
            "--require-hashes",
            "-d",
            MADE,
            "-r",
            listing("locked", lines),
            *for_target(job),
        ):
            break
        fetched = {pin_of(source.name)[0] for source in sources_in(MADE)}
        if not any(pin.split("==")[0] in fetched for pin in left):
            sys.exit(f"a source distribution is not named after its project: {sorted(fetched)}")
        left = {pin: hashes for pin, hashes in left.items() if pin.split("==")[0] not in fetched}
    for source in sources_in(MADE):
        fetch_tools(job, source)


def build(job: Job, wheels: Path = MADE) -> None:
    (fetched,) = inputs()
    for source in sources_in(fetched):
        if pip(
            job,
            "wheel",
            "--no-deps",
            "--use-pep517",
            f"--find-links={fetched / TOOLS.name}",
            "-w",
            wheels,
            source,
            may_fail=True,
        ):
            sys.exit(f"{source.name} could not be built")


def install(job: Job) -> None:
    built = Path("/tmp/built")
    built.mkdir()
    build(job, built)
    if pins := chosen(job):
        # With what they need in turn, so that a lock that leaves something out fails here.
        wanted = listing("wanted", pins + ([] if job.get("foreign") else job["wanted"]))
        places = [f"--find-links={folder}" for folder in [*inputs(), built]]
        options = ["--only-binary=:all:", "--no-compile", "--no-warn-conflicts", "--no-warn-script-location"]
        pip(job, "install", "--target", MADE, "-r", wanted, *places, *options, *for_target(job))

    name = (job.get("foreign") or probe(job))["interpreter"].replace("cpython", "python")
    for script in MADE.glob("bin/*"):
        first, _, rest = script.read_bytes().partition(b"\n")
        if first.startswith(b"#!") and b"python" in first:
            script.write_bytes(f"#!/usr/bin/env {name}\n".encode() + rest)
    # A folder on PYTHONPATH has its .pth files read only when asked.
    if any(MADE.glob("*.pth")) and not (MADE / "sitecustomize.py").exists():
        (MADE / "sitecustomize.py").write_text(f"import site\n\nsite.addsitedir({PLACE!r})\n")
    if name == "python{}.{}".format(*sys.version_info):
        # A layer never changes and keeps no times, so its bytecode is never checked against its source.
        compiling = [
            "-m",
            "compileall",
            "-qq",
            "-j0",
            "--invalidation-mode=unchecked-hash",
            "-s",
            str(MADE),
            "-p",
            PLACE,
        ]
        subprocess.run([sys.executable, "-I", *compiling, MADE], check=False)


def probe(_: Job) -> dict[str, Any]:
    try:
        glibc = [int(number) for number in (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1].split(".")[:2]]
    except (OSError, ValueError, IndexError):
        glibc = None
    interpreter = "{}{}.{}{}".format(sys.implementation.name, *sys.version_info[:2], sys.abiflags)
    return {"interpreter": interpreter, "architecture": platform.machine(), "glibc": glibc}


def main(step: str) -> None:
    if step.endswith("pip"):
        return be_pip(is_guarded=step == "guarded-pip")
    steps: dict[str, Callable[[Job], object]] = {it.__name__: it for it in [probe, resolve, fetch, build, install]}
    MADE.mkdir()
    find_pip()
    value = steps[step](json.load(sys.stdin))
    links = {str(path.relative_to(MADE)): os.readlink(path) for path in MADE.rglob("*") if path.is_symlink()}
    Path("/out/answer.json").write_text(json.dumps({"value": value, "links": links}))


if __name__ == "__main__":
    main(sys.argv[1])
