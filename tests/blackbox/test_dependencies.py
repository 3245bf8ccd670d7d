"""Locks and layers, made by the real pip and npm."""

import base64
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.registry import Registry

LOCK = "openchia-python.lock"


@pytest.fixture
def registry(commons):
    with Registry(commons) as server:
        server.wheel("alpha", needs=["beta"])
        server.wheel("beta")
        yield server


@pytest.fixture(params=["native", "docker"])
def both(request, make_chia):
    return make_chia(request.param)


def python_package(
    chia, registry, requirements="alpha\n", source="import alpha, beta; print(alpha.VERSION, beta.VERSION)", **options
):
    chia.config(**registry.settings())
    folder = chia.package(source, approve=False, **options)
    if requirements:
        chia.write(f"{folder}/requirements.txt", requirements)
    return folder


def node_package(chia, registry, source, **dependencies):
    chia.config(**registry.settings())
    chia.package(command=["node", "main.mjs"], approve=False)
    chia.write("package/main.mjs", source)
    chia.write("package/package.json", json.dumps({"dependencies": dependencies, "scripts": {"postinstall": "exit 1"}}))


def layers(chia):
    return list(chia.home.glob("layers/*/*.json"))


def go_offline(chia):
    chia.config(registries={"pypi": "https://localhost:1/simple", "npm": "https://localhost:1"})


@pytest.mark.long
def test_numpy_pandas_and_openai_from_the_real_index_and_then_offline(both):
    both.package(
        "import numpy, openai, pandas; print(pandas.Series(numpy.arange(4)).sum(), openai.OpenAI().base_url)",
        approve=False,
    )
    both.write("package/requirements.txt", "numpy\npandas\nopenai\n")
    assert both("run", "package").out == "6 http://127.0.0.1/v1/\n"
    lock = (both.folder / "package" / LOCK).read_text()
    assert "numpy==" in lock and "--hash=sha256:" in lock and "://" not in lock
    go_offline(both)
    assert both("run", "package").out.startswith("6 ")


def test_an_npm_lock_from_the_real_registry_and_then_offline(both):
    both.env["OPENCHIA_CONTAINER_IMAGE"] = "lab.invalid/node:1"
    both.package(command=["node", "main.mjs"], approve=False)
    both.write("package/main.mjs", "import semver from 'semver'; console.log(semver.major('3.2.1'))")
    both.write("package/package.json", '{"dependencies": {"semver": "^7"}}')
    subprocess.run(
        ["npm", "install", "--package-lock-only"], cwd=both.folder / "package", check=True, capture_output=True
    )
    assert both("run", "package").out == "3\n"
    go_offline(both)
    assert both("run", "package").out == "3\n"


def test_a_source_distribution_from_the_real_index_and_then_offline(both):
    both.package("import docopt; print(docopt.__version__)", approve=False)
    both.write("package/requirements.txt", "docopt==0.6.2\n")
    assert both("run", "package").out == "0.6.2\n"
    go_offline(both)
    assert both("run", "package").out == "0.6.2\n"


def test_a_layer_is_read_only_shared_and_named_in_the_receipt_and_the_evidence(each, registry):
    python_package(
        each,
        registry,
        source="import alpha, os; print(alpha.VERSION, os.access(os.path.dirname(alpha.__file__), os.W_OK))",
    )
    assert each("run", "package").out == "1.0 False\n"
    (layer,) = each.evidence()["layers"]
    assert each.json("receipt", "package")["layers"] == [layer]

    asked = len(registry.seen)
    python_package(each, registry, folder="other", command=["alpha-tool"])
    shutil.copy(each.folder / "package" / LOCK, each.folder / "other")
    assert each("run", "other").out == "alpha 1.0\n"
    assert each.evidence()["layers"] == [layer] and len(registry.seen) == asked
    assert [run["name"] for run in each.json("runs")] == ["test", "test"]


def test_the_lock_holds_until_the_requirements_change_and_then_moves_least(chia, registry):
    python_package(chia, registry)
    first = chia("build", "package").out
    registry.wheel("beta", "2.0"), registry.wheel("gamma")
    assert chia("build", "package").out == first
    chia.write("package/requirements.txt", "alpha\ngamma\n")
    assert chia("run", "package").out == "1.0 1.0\n"
    (chia.folder / "package" / LOCK).unlink()
    assert chia("run", "package").out == "1.0 2.0\n"


def test_a_lock_from_another_machine_gives_the_same_id_and_is_not_resolved_again(make_chia, registry):
    first, second = make_chia(), make_chia("native-user")
    python_package(first, registry)
    first.write("package/.gitignore", "*.lock\n")
    built = first("build", "package").out
    registry.wheel("beta", "2.0")
    second.config(**registry.settings())
    for file in (first.folder / "package").iterdir():
        os.utime(second.write(f"some/where/{file.name}", file.read_bytes(), 0o600), (1, 1))
    assert second("build", "some/where", umask=0o077).out == built
    assert second("run", "some/where").out == "1.0 1.0\n"


SAVED = {
    "plain": b"alpha>=1\n",
    "a BOM and CRLF": b"\xef\xbb\xbf# ours\r\n\r\nAlpha >= 1  # why\r\n",
    "lone CRs": b"# ours\ralpha>=1\r",
    "UTF-16": "alpha>=1\r\n".encode("utf-16"),
    "an include": b"-r more/base.txt\n--prefer-binary\n",
    "a continued line": b"alpha \\\n  >=1",
}


def test_requirement_files_as_people_save_them_give_one_lock(chia, registry):
    python_package(chia, registry)
    chia.write("package/more/base.txt", "-r ../requirements.txt\nalpha>=1\n")
    for content in SAVED.values():
        chia.write("package/requirements.txt", content)
        assert chia("run", "package").out == "1.0 1.0\n"
    assert len([seen for seen in registry.seen if seen.path.startswith("/files/alpha")]) == 1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-r ../secret.txt", "not a file inside the package's folder"),
        ("-r absent.txt", "requirements.txt:2: there is no such file"),
        ("--extra-index-url https://user:hunter2@other.example", "cannot choose where dependencies come from"),
        ("alpha @ https://other.example/alpha.whl", "requirements.txt:2: this does not name a project"),
        ("git+https://other.example/a.git", "does not name a project"),
        ("-e .", "not supported"),
    ],
)
def test_a_requirement_cannot_name_another_place(chia, registry, line, said):
    chia.write("secret.txt", "hunter2")
    python_package(chia, registry, f"beta\n{line}\n")
    refused = chia("build", "package", code=1).err
    assert said in refused and "hunter2" not in refused and not registry.seen


def test_inline_script_metadata_and_a_project_file(chia, registry):
    source = '# /// script\r\n# dependencies = [\r\n#   "alpha",\r\n# ]\r\n# ///\r\nimport alpha; print(alpha.VERSION)'
    python_package(chia, registry, None, source)
    assert chia("run", "package").out == "1.0\n"
    python_package(chia, registry, None, "import beta; print(beta.VERSION)", folder="project")
    chia.write("project/pyproject.toml", '[project]\nname = "p"\ndependencies = ["beta"]\n')
    assert chia("run", "project").out == "1.0\n"


def test_a_lock_made_by_uv_with_extras_and_markers(chia):
    with Registry() as registry:
        registry.wheel("beta"), registry.wheel("windows"), registry.wheel("unused")
        more = "Provides-Extra: more\nRequires-Dist: beta; extra == 'more'\nRequires-Dist: windows; os_name == 'nt'\n"
        registry.wheel(
            "alpha", extra={"alpha-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: alpha\nVersion: 1.0\n{more}"}
        )
        python_package(
            chia,
            registry,
            None,
            "import os; print(sorted(n for n in os.listdir('/layers/python') if n.endswith('.py')))",
        )
        project = '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["{}"]\noptional-dependencies.other = ["unused"]\n'
        chia.write("package/pyproject.toml", project.format("alpha[more]"))
        uv = [
            Path(sys.executable).with_name("uv"),
            "lock",
            "-q",
            "--no-cache",
            "--python",
            sys.executable,
            "--default-index",
            f"{registry.url}/simple",
        ]
        subprocess.run(uv, cwd=chia.folder / "package", check=True)
        assert chia("run", "package").out == "['alpha.py', 'beta.py']\n"
        assert not (chia.folder / "package" / LOCK).exists()
        chia.write("package/pyproject.toml", project.format("alpha[more]>=2"))
        assert "alpha" in chia("run", "package", code=125).err


def test_a_wrong_hash_names_the_dependency_and_leaves_no_layer(chia, registry):
    python_package(chia, registry, f"beta==1.0 --hash=sha256:{'0' * 64}\n", "import beta")
    refused = chia("build", "package", code=1).err
    assert "beta" in refused and "DO NOT MATCH" in refused and not layers(chia)
    chia.write("package/requirements.txt", f"beta==1.0 --hash=sha256:{registry.hashes['beta-1.0-py3-none-any.whl']}\n")
    chia("run", "package")

    registry.module("left")
    node_package(chia, registry, "import 'left'", left="1")
    chia("build", "package")
    shutil.rmtree(chia.home / "layers")
    registry.files["left.tgz"] += b"\0"
    (chia.folder / "package/requirements.txt").unlink()
    refused = chia("build", "package", code=1).err
    assert "left" in refused and "EINTEGRITY" in refused and not layers(chia)


def test_an_unreachable_registry_an_unknown_name_and_a_failed_build_name_the_dependency(chia, registry):
    registry.source("broken", "raise SystemExit('no compiler')")
    for name, said in [("nowhere", "No matching distribution found for nowhere"), ("broken", "broken-1.0.tar.gz")]:
        python_package(chia, registry, name)
        assert said in chia("build", "package", code=1).err
    go_offline(chia)
    refused = chia("build", "package", code=1).err
    assert "broken" in refused and "localhost:1 did not answer" in refused
    assert not layers(chia) and not (chia.folder / "package" / LOCK).exists()


@pytest.fixture
def bait(chia):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener.getsockname()[1], str(chia.write("secret.txt", "secret"))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_build_back_end_reaches_no_listener_file_or_registry(both, registry, bait):
    port, secret = bait
    code = f"""
        import socket, urllib.request
        def fails(attempt):
            try: attempt()
            except OSError: return True
        found = [fails(lambda: socket.create_connection(("127.0.0.1", {port}))), fails(lambda: open({secret!r})),
                 fails(lambda: urllib.request.urlopen("{registry.url}/from-the-back-end"))]
    """
    registry.source("built", code, needs=["beta"])
    python_package(both, registry, "built", "import beta, built; print(built.FOUND)")
    # Once while it is resolved, and once from the lock.
    for _ in range(2):
        assert both("run", "package").out == "[True, True, True]\n"
        shutil.rmtree(both.home / "layers")
    assert not any("back-end" in seen.path for seen in registry.seen)


def test_an_install_script_reaches_no_listener_file_or_registry(both, registry, bait):
    chia = both
    chia.env["OPENCHIA_CONTAINER_IMAGE"] = "lab.invalid/node:1"
    port, secret = bait
    script = f"""
        const fs = require("fs"), tried = (promise) => promise.then(() => "reached", () => "failed");
        Promise.all([fetch("http://127.0.0.1:{port}"), fetch("{registry.url}/from-the-script"), fs.promises.readFile("{secret}")].map(tried))
          .then((found) => fs.writeFileSync("index.js", `module.exports = "${{found}}"`));
    """
    registry.module(
        "@acme/scripted",
        files={"setup.js": script, "cli.js": "#!/usr/bin/env node\nconsole.log('cli')"},
        scripts={"postinstall": "node setup.js"},
        bin={"scripted": "cli.js"},
    )
    source = "import found from '@acme/scripted'; import {execSync} from 'child_process'; console.log(found, '' + execSync('scripted'))"
    node_package(chia, registry, source, **{"@acme/scripted": "1"})
    assert chia("run", "package").out.split() == ["failed,failed,failed", "cli"]
    assert not any("from-the-script" in seen.path for seen in registry.seen)
    assert "://" not in (chia.folder / "package/package-lock.json").read_text()


def test_links_and_paths_that_escape_are_refused(chia, registry):
    registry.module("linker", scripts={"postinstall": "ln -s /etc/passwd stolen"})
    node_package(chia, registry, "", linker="1")
    assert "linker/stolen is a link to /etc/passwd" in chia("build", "package", code=1).err
    registry.source("climber", extra={"climber-1.0/../../../escaped": "x"})
    python_package(chia, registry, "climber", folder="python")
    assert "climber" in chia("build", "python", code=1).err
    assert not layers(chia)


def test_fetching_reaches_only_the_registries(chia, registry, api):
    registry.url, listed = api.url, registry.url
    python_package(chia, registry)
    settings = registry.settings() | {"registries": {"pypi": f"{listed}/simple"}}
    chia.config(**settings)
    chia("build", "package", code=1)
    assert not api.seen

    api.answer = registry.serve
    settings["registries"]["downloads"] = [api.host]
    chia.config(**settings)
    assert chia("run", "package").out == "1.0 1.0\n"


def test_the_users_own_clients_name_the_registries_and_their_passwords_stay_on_the_host(chia):
    with Registry() as registry:
        registry.wheel("beta"), registry.module("left")
        registry.login = "Basic " + base64.b64encode(b"me:hunter2/").decode()
        chia.write(".config/pip/pip.conf", f"[global]\nindex-url = http://me:hunter2%2F@{registry.host}/simple\n")
        assert chia("exec", "--with", "beta", "--", "beta-tool").out == "beta 1.0\n"
        registry.login = "Bearer hunter2"
        chia.write(".npmrc", f"registry={registry.url}\n//{registry.host}/:_authToken=hunter2\n")
        assert chia("exec", "--with", "left", "node", "-p", "require('left')").out == "42\n"
    assert not any(b"hunter2" in path.read_bytes() for path in chia.home.rglob("*") if path.is_file())


def test_one_off_dependencies_are_locked_once_and_leave_the_folder_empty(both, registry):
    both.config(**registry.settings())
    words = ["exec", "--with", "alpha", "--image", "lab.invalid/full:1"][: 5 if both.launcher.is_container else 3]
    source = "import alpha, os; print(os.listdir())"
    assert both(*words, "python3", "-c", source, env={"OPENCHIA_CONTAINER_IMAGE": "absent"}).out == "[]\n"
    go_offline(both)
    assert both(*words, "alpha-tool").out == "alpha 1.0\n"


def test_nothing_is_installed_when_told_so_or_from_a_one_off_commands_files(chia, registry):
    python_package(chia, registry, source="print('ran')", dependencies="none")
    assert chia("run", "package").out == "ran\n"
    assert chia("exec", "--file", chia.folder / "package/requirements.txt", "cat", "requirements.txt").out == "alpha\n"
    assert not registry.seen


def test_layers_for_another_platform_travel_in_a_pack(make_chia, registry):
    builder, runner = make_chia(), make_chia()
    for machine in ["x86_64", "aarch64"]:
        registry.wheel("native", code=f"print({machine!r})", tag=f"py3-none-manylinux_2_17_{machine}")
    python_package(builder, registry, "native", "import native")
    built = builder.json("build", "package", "--platform", "linux/arm64", "--platform", "linux/amd64")
    for layer in built["layers"]:
        stored = builder.home / "snapshots/1" / layer["snapshot"][7:] / "native.py"
        assert layer["target"]["architecture"] in stored.read_text()

    builder("pack", "package", "--with-layers", "-o", runner.folder / "packed")
    go_offline(runner)
    runner("import", "packed", "--key", runner.write("key.pem", builder("key").out))
    assert runner("run", built["package"]).out == f"{os.uname().machine}\n"
    # Its builder has no say over what another package with the same lock runs.
    shutil.copytree(builder.folder / "package", runner.folder / "other")
    runner.write("other/main.py", "import native  # edited")
    assert "did not answer" in runner("run", "other", code=125).err


def test_the_bill_of_materials_passes_its_schema(chia, registry):
    from cyclonedx.schema import SchemaVersion
    from cyclonedx.validation.json import JsonStrictValidator

    registry.module("@acme/left")
    node_package(chia, registry, "", **{"@acme/left": "1"})
    chia.write("package/requirements.txt", "alpha")
    text = chia("sbom", "package").out
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    libraries = {it["purl"]: it["hashes"] for it in json.loads(text)["components"] if it["type"] == "library"}
    assert list(libraries) == ["pkg:pypi/alpha@1.0", "pkg:pypi/beta@1.0", "pkg:npm/%40acme/left@1.0.0"]
    assert libraries["pkg:pypi/beta@1.0"] == [
        {"alg": "SHA-256", "content": registry.hashes["beta-1.0-py3-none-any.whl"]}
    ]


def test_a_dependency_change_shows_between_authority_and_code(chia, registry):
    python_package(chia, registry)
    chia("approve", "package", "--yes")
    registry.wheel("beta", "2.0")
    python_package(chia, registry, "alpha\nbeta>=2\n", limits={"memory": "3GiB"})
    shown = chia("show", "package", "--diff").out
    places = [shown.index(text) for text in ["limit memory: 2GiB -> 3GiB", "python beta: 1.0 -> 2.0", "+beta>=2"]]
    assert places == sorted(places)


def test_a_stale_npm_lock_is_named_with_what_it_lacks(chia, registry):
    registry.module("first"), registry.module("second")
    node_package(chia, registry, "", first="*")
    chia("run", "package")
    node_package(chia, registry, "", first="*", second="*")
    assert "package-lock.json is out of date, and lacks second" in chia("run", "package", code=125).err


def test_an_image_is_not_ignored_by_an_executor_that_takes_none(chia):
    assert "--image needs a container" in chia("exec", "--image", "any", "true", code=125).err


@pytest.mark.parametrize("line", ["alpha;--pre", "alpha ; os_name == 'posix'\t--pre", "alpha< --h)ash=1"])
def test_a_requirement_cannot_carry_an_option_to_pip(chia, registry, line):
    python_package(chia, registry, line)
    assert "does not name a project" in chia("run", "package", code=125).err and not registry.seen
    python_package(chia, registry, "alpha ; os_name == 'posix'")
    chia("run", "package")
