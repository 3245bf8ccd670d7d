import os
import shutil
import tempfile
from pathlib import Path

import pytest
from support import lab, provider
from support.chia import Chia
from support.server import Server, make_certificates

TOKEN = "sk-test-5ecret/0123456789"


@pytest.fixture(scope="session")
def commons():
    """A folder that the ordinary user can read too, which the checkout may not be."""
    os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/var/tmp", prefix="openchia-test-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(os.environ.get("OPENCHIA_TEST_EXECUTABLE", lab.ROOT / "target/debug/openchia"), folder / "openchia")
        make_certificates(folder)
        yield folder


@pytest.fixture
def make_chia(commons):
    made = []

    def make(launcher="native"):
        launcher = lab.launcher(launcher, commons) if isinstance(launcher, str) else launcher
        made.append(Chia(commons / "openchia", Path(tempfile.mkdtemp(dir=commons)), launcher))
        made[-1].env["TEST_TOKEN"] = TOKEN
        return made[-1]

    yield make
    for chia in made:
        chia.close()
        shutil.rmtree(chia.folder)


@pytest.fixture
def chia(make_chia):
    """For what no launcher changes."""
    return make_chia()


@pytest.fixture(params=lab.LAUNCHERS)
def each(request, make_chia):
    """The conformance table: a test that takes this runs under every launcher."""
    return make_chia(request.param)


@pytest.fixture(params=[name for name in lab.LAUNCHERS if name in ("docker", "podman")])
def engine(request, make_chia):
    return make_chia(request.param)


@pytest.fixture
def token():
    return TOKEN


@pytest.fixture
def api(commons):
    with Server(commons) as server:
        yield server


@pytest.fixture
def model():
    with Server(answer=provider.answer) as server:
        yield server


@pytest.fixture
def clients():
    lab.need((lab.CLIENTS / "stamp").exists(), "the set of real clients")
    return lab.CLIENTS


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    lab.need(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def pytest_configure(config):
    config.addinivalue_line("markers", "conformance: runs under every launcher")
    config.addinivalue_line("markers", "long: takes so long that it must not be started last")


def pytest_collection_modifyitems(items):
    for item in items:
        if "each" in item.fixturenames:
            item.add_marker("conformance")
    items.sort(key=lambda item: not item.get_closest_marker("long"))
