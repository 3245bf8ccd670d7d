"""Promise 9: any change, removal or reordering is detected, offline, with the verifier's own keys."""

import base64
import json
import os
import random
import re
import shutil
import subprocess
import tarfile
import time

import jsonschema
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey
from support import lab
from support.forgery import reseal, write_tar
from support.runs import prepare, rich_run

FIXTURES = lab.ROOT / "tests/fixtures"


@pytest.fixture
def ran(chia, api, model):
    rich_run(chia, api, model)
    chia.write("key.pem", chia("key").raw)
    return chia


def read_tar(path):
    with tarfile.open(path) as archive:
        return {entry.name: archive.extractfile(entry).read() for entry in archive}


def flipped(content, chance):
    at = chance.randrange(len(content))
    return content[:at] + bytes([content[at] ^ (1 << chance.randrange(8))]) + content[at + 1 :]


def test_every_tampering_fails(ran, api, model):
    chance, folder = random.Random(20270104), ran.run_folder()
    rich_run(ran, api, model)
    other = (ran.run_folder() / "journal.jsonl").read_bytes().splitlines(keepends=True)
    journal = folder / "journal.jsonl"
    lines = journal.read_bytes().splitlines(keepends=True)
    cases = [
        (path, flipped(path.read_bytes(), chance))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        for _ in range(60)
    ]
    for at in range(len(lines)):
        before, line, after = lines[:at], [lines[at]], lines[at + 1 :]
        edits = [
            before,
            before + after,
            before + line + line + after,
            before + [other[at]] + after,
            before + other[at:],
        ]
        cases += [
            (journal, b"".join(edit)) for edit in edits + ([before + after[:1] + line + after[1:]] if after else [])
        ]
    cases += [
        (folder / "seal.json", (ran.run_folder() / "seal.json").read_bytes()),
        (folder / "blobs.pack", (folder / "blobs.pack").read_bytes()[:-1]),
    ]
    assert len({path for path, _ in cases}) == 4
    for path, content in cases:
        original = path.read_bytes()
        path.write_bytes(content)
        ran("verify", folder.name, code=1)
        path.write_bytes(original)
    ran("verify", folder.name, "--require-content")


def test_a_failure_names_the_first_bad_record(ran):
    journal = ran.run_folder() / "journal.jsonl"
    lines = journal.read_text().splitlines(keepends=True)
    at = next(index for index, line in enumerate(lines) if "/v1/things" in line)
    journal.write_text("".join(lines).replace("/v1/things", "/v1/thingz"))
    assert f"record {at} was changed" in ran("verify", "last", code=1).err
    assert "DOES NOT VERIFY" in ran("evidence", "last").out and ran.json("verify", "last", code=1)["verified"] is False


def test_allowed_exchanges_must_fit_the_recorded_rules_and_budgets(ran):
    reseal(ran, lambda *_: None)
    ran("verify", "forged.tar")
    for cause, change in [
        ("its rule", lambda _, first: first("request").update(path="/admin")),
        ("its rule", lambda _, first: first("request").update(method="DELETE")),
        ("its rule", lambda _, first: first("started")["config"].update(allowed_hosts=[])),
        ("no approval", lambda _, first: first("started").update(approval=None)),
        ("budget of `api`", lambda _, first: first("launched")["authority"]["rules"][0].update(max_requests=1)),
        ("budget of `writer`", lambda _, first: first("launched")["authority"]["models"]["writer"].update(max_calls=1)),
        (
            "budget of `writer`",
            lambda _, first: first("launched")["authority"]["models"]["writer"].update(max_tokens=100),
        ),
        ("run's budget", lambda _, first: first("started").update(budget_usd="0.001")),
        ("out of order", lambda records, _: records.insert(1, records.pop(2))),
        (
            "out of order",
            lambda records, _: records.remove(next(record for record in records if "response" in record["event"])),
        ),
    ]:
        reseal(ran, change)
        assert cause in ran("verify", "forged.tar", code=1).err


def test_a_bundle_verifies_on_a_machine_with_no_store_and_only_with_the_verifiers_key(ran, make_chia):
    evidence, verifier = ran.evidence(), make_chia()
    key, bundle = ran.folder / "key.pem", ran.folder / "bare.tar"
    ran("export", "last", "-o", bundle), ran("export", "last", "-o", "full.tar", "--with-content")
    assert list(read_tar(bundle)) == ["seal.json", "journal.jsonl"] and not re.search(
        b"needle|secret=query|piped|What is", bundle.read_bytes()
    )
    assert "not trusted" in verifier("verify", bundle, code=1).err
    assert "is absent" in verifier("verify", bundle, "--key", key).out and not verifier.home.exists()
    verifier("verify", bundle, "--key", key, "--require-content", code=1)
    verifier("verify", ran.folder / "full.tar", "--key", key, "--require-content")
    verifier.config(trusted_keys=[key])
    verifier("verify", bundle, "--package", evidence["package"])
    verifier("verify", bundle, "--package", "sha256:" + "0" * 64, code=1)
    assert (
        "answer.txt" in verifier("verify", bundle, "--output", ran.folder / "out" / evidence["run"] / "answer.txt").out
    )
    assert "did not come from" in verifier("verify", bundle, "--output", key, code=1).err
    verifier("verify", bundle, "--key", verifier.write("own.pem", verifier("key").raw), code=1)


def test_a_bad_bundle_is_refused_quickly_and_nothing_is_unpacked(ran):
    ran("export", "last", "-o", "full.tar", "--with-content")
    files, whole, bad = (
        read_tar(ran.folder / "full.tar"),
        (ran.folder / "full.tar").read_bytes(),
        ran.folder / "bad.tar",
    )
    link, chance = tarfile.TarInfo("blobs/" + "a" * 64), random.Random(1)
    link.type, link.linkname = tarfile.SYMTYPE, "/etc/passwd"

    def refused():
        began = time.monotonic()
        for command, code in [("verify", 1), ("replay", 125)]:
            ran(command, bad, code=code)
        assert time.monotonic() - began < 10 and not (ran.folder / "escape").exists()

    for extra in [
        (link, b""),
        ("../escape", b"x"),
        (f"{ran.folder}/escape"[-99:], b"x"),
        ("seal.json", files["seal.json"]),
        ("blobs/" + "a" * 64, b"x"),
    ]:
        write_tar(bad, files, [extra])
        refused()
    for name in files:
        write_tar(bad, files | {name: flipped(files[name], chance)})
        refused()
    for length in [0, 100, 512, len(whole) // 2, len(whole) - 1024]:
        bad.write_bytes(whole[:length])
        refused()
    huge = tarfile.TarInfo("journal.jsonl")
    huge.size = 7 << 30
    write_tar(bad, {"seal.json": files["seal.json"]})
    bad.write_bytes(
        bad.read_bytes().rstrip(b"\0").ljust(512 + -(-len(files["seal.json"]) // 512) * 512, b"\0")
        + huge.tobuf(tarfile.USTAR_FORMAT)
    )
    os.truncate(bad, 8 << 30)
    refused()


def test_other_peoples_tools_accept_a_seal(ran):
    envelope = Envelope.from_dict(json.loads((ran.run_folder() / "seal.json").read_text()))
    key = SSlibKey.from_crypto(
        load_pem_public_key((ran.folder / "key.pem").read_bytes()), keyid=next(iter(envelope.signatures))
    )
    assert envelope.verify([key], 1)

    recipe = re.search(
        r"## Checking a seal with OpenSSL alone.*?```sh\n(.*?)```", (lab.ROOT / "docs/formats.md").read_text(), re.S
    )[1]
    ran("export", "last", "-o", "run.tar")
    assert "Signature Verified Successfully" in subprocess.check_output(
        ["sh", "-ec", recipe], cwd=ran.folder, text=True
    )
    files = read_tar(ran.folder / "run.tar")
    write_tar(ran.folder / "run.tar", files | {"journal.jsonl": files["journal.jsonl"] + b"\n"})
    assert subprocess.run(["sh", "-ec", recipe], cwd=ran.folder, capture_output=True).returncode


def test_the_published_schemas_are_current_and_fit_real_evidence(ran):
    folder = ran.run_folder()
    seal = json.loads((folder / "seal.json").read_text())
    documents = {"seal": [seal], "statement": [json.loads(base64.b64decode(seal["payload"]))]}
    for name, path in [("journal", folder / "journal.jsonl"), ("ledger", ran.home / "ledger-1.jsonl")]:
        documents[name] = map(json.loads, path.read_text().splitlines())
    for name, found in documents.items():
        schema = json.loads((lab.ROOT / f"docs/schemas/{name}.json").read_text())
        assert schema == ran.json("schema", name), f"run: openchia schema {name} >docs/schemas/{name}.json"
        validator = jsonschema.Draft202012Validator(schema)
        assert all(validator.is_valid(document) for document in found) and not validator.is_valid({"event": {}})


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("format-*")), ids=lambda folder: folder.name)
def test_what_a_released_version_stored_still_opens(chia, folder):
    key = ["--key", folder / "key.pem"]
    chia("verify", folder / "digests.tar", *key)
    chia("verify", folder / "content.tar", "--require-content", *key)
    assert "What is chia?" in chia("evidence", folder / "content.tar", "--transcript", *key).out
    assert "every request matched; the outputs are the same" in chia("replay", folder / "content.tar", *key).err
    shutil.rmtree(chia.home)
    subprocess.run(["tar", "-xf", folder / "home.tar", "--no-same-owner", "-C", chia.folder], check=True)
    chia("verify", "--all", "--require-content")
    assert chia.json("show", chia.evidence()["package"])["approval"]


def test_released_episodes_batches_receipts_and_packs_still_open(chia, make_chia):
    folder = FIXTURES / "episodes-1"
    subprocess.run(["tar", "-xf", folder / "home.tar.gz", "--no-same-owner", "-C", chia.folder], check=True)
    chia("verify", "--all", "--require-content")
    chia("verify", "--batch", next(chia.home.glob("batches/*/summary.json")))
    evidence = chia.evidence()
    assert len(evidence["episodes"]) == 3 and chia("diff").out.endswith("+more\n+more\n")
    assert chia.json("receipt", evidence["package"]) and chia.json("show", evidence["package"])["approval"]
    other = make_chia()
    other("import", folder / "package.tar", "--key", other.write("key.pem", chia("key").out))
    assert other.json("show", evidence["package"])["name"] == "tree"


def test_the_key_is_private_and_rotation_keeps_old_evidence_valid(ran):
    assert (ran.home / "signing-key.pem").stat().st_mode & 0o777 == 0o600 and (
        ran.home / "runs"
    ).stat().st_mode & 0o077 == 0
    old = ran.evidence()["run"]
    assert ran("key", "rotate").out != (ran.folder / "key.pem").read_text()
    ran("exec", "--", "true")
    ran("verify", "last", "--key", "key.pem", code=1)
    ran("verify", old, "--key", ran.write("all.pem", ran("key", "--all").raw))
    ran("verify", "--all")


def test_the_signing_key_can_be_a_credential(chia):
    chia.env["CI_KEY"] = subprocess.check_output(["openssl", "genpkey", "-algorithm", "ed25519"], text=True)
    chia.config(signing_key="ci", egress={"credentials": {"ci": {"kind": "env", "variable": "CI_KEY", "hosts": []}}})
    chia("exec", "--", "true")
    public = subprocess.check_output(["openssl", "pkey", "-pubout"], input=chia.env["CI_KEY"].encode())
    chia("verify", "last", "--key", chia.write("public.pem", public))
    assert not (chia.home / "signing-key.pem").exists()


def test_the_ledger_shows_deletions_and_a_checkpoint_shows_truncation(ran):
    ledger, first = ran.home / "ledger-1.jsonl", ran.run_folder()
    before = ledger.read_bytes()
    ran("exec", "--", "true")
    ran.write("checkpoint", ran("ledger", "head").raw)
    ran("verify", "--all", "--checkpoint", "checkpoint")

    shutil.rmtree(ran.run_folder())
    assert "has been deleted" in ran("verify", "--all", code=1).err
    ledger.write_bytes(before)
    ran("verify", "--all")
    assert "cut short" in ran("verify", "--all", "--checkpoint", "checkpoint", code=1).err
    ran("exec", "--", "true")
    assert "rewritten" in ran("verify", "--all", "--checkpoint", "checkpoint", code=1).err

    approval = next(ran.home.glob("approvals/*.json"))
    approval.write_text(approval.read_text().replace("unreviewed", "reviewed"))
    assert "not what the ledger says" in ran("verify", "--all", code=1).err
    ledger.write_bytes(before.replace(first.name.encode(), b"0" * 16, 1))
    assert "entry 1 of the ledger was changed" in ran("verify", "--all", code=1).err


def test_200_kills_lose_no_request_that_the_server_saw(chia, api, model):
    source = "import sys\nfrom http_client import *\nfor n in range(900): fetch(f'{API}/v1/{sys.argv[1]}/{n}', *(['POST', 'x'] if n % 2 else []))"
    prepare(chia, api, model, source)
    chance = random.Random(9)
    for number in range(200):
        seen, process = len(api.seen), chia.start("run", "package", "--", str(number))
        # One in three dies on the way up, and the others among their requests.
        while len(api.seen) < seen + number % 3 and process.poll() is None:
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 0.04))
        process.kill()
        chia.finish(process, -9)
    assert chia.json("verify", "--all")["runs_live"] == 0
    records = (
        json.loads(line)
        for journal in chia.home.glob("runs/*/journal.jsonl")
        for line in journal.read_text().splitlines()
    )
    recorded = {record["event"]["request"]["path"] for record in records if "request" in record["event"]}
    assert len(api.seen) >= 199 and {seen.path for seen in api.seen} <= recorded


def test_a_full_disk_stops_the_run_before_another_request_leaves(chia, api, model):
    lab.need(lab.IS_ROOT, "root, to mount a small disk")
    chia("key")
    disk = chia.home / "runs"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", disk], check=True)
    try:
        chia("exec", "--", "echo", "earlier")
        prepare(
            chia,
            api,
            model,
            "from http_client import *\nfor n in range(900):\n    try: fetch(f'{API}/v1/{n}')\n    except Exception: pass",
        )
        assert "No space left" in chia("run", "package", code=125).err
        subprocess.run(["mount", "-o", "remount,size=4m", disk], check=True)
        evidence = chia.evidence()
        assert evidence["status"] == "interrupted" and 0 < len(api.seen) < 900
        assert {seen.path for seen in api.seen} <= {exchange["path"] for exchange in evidence["exchanges"]}
        assert chia.json("verify", "--all")["runs_verified"] == 2
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_streamed_upload_must_fit_its_rule(chia, api):
    chia.config(egress=api.egress())
    source = f"from http_client import *\nfetch('{api.url}/v1/a', 'POST', bytes(200_000))"
    chia.package(source, egress_allowlist=[api.rule(methods=["POST"], read_only=True)])
    chia("run", "package")
    for most, code in [(200_000, 0), (199_999, 1)]:
        reseal(
            chia, lambda _, first, most=most: first("launched")["authority"]["rules"][0].update(max_request_bytes=most)
        )
        chia("verify", "forged.tar", code=code)
