"""Bundles that openchia would not write."""

import base64
import hashlib
import io
import json
import tarfile

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.dsse import Envelope


def write_tar(path, files, extra=()):
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in [*files.items(), *extra]:
            entry = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def reseal(chia, change):
    """Forges a whole, well-chained and signed journal, as a faulty host would write it."""
    folder = chia.run_folder()
    records = [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]
    change(records, lambda kind: next(record["event"][kind] for record in records if kind in record["event"]))
    journal, last = b"", "sha256:" + "0" * 64
    for seq, record in enumerate(records):
        line = json.dumps(record | {"seq": seq, "prev": last}).encode() + b"\n"
        journal, last = journal + line, "sha256:" + hashlib.sha256(line).hexdigest()
    envelope = json.loads((folder / "seal.json").read_text())
    statement = json.loads(base64.b64decode(envelope["payload"]))
    statement["predicate"] |= {
        "chain": {"records": len(records), "last": last},
        "journal": "sha256:" + hashlib.sha256(journal).hexdigest(),
    }
    payload = json.dumps(statement).encode()
    signature = load_pem_private_key((chia.home / "signing-key.pem").read_bytes(), None).sign(
        Envelope(payload, envelope["payloadType"], {}).pae()
    )
    envelope["payload"], envelope["signatures"][0]["sig"] = (
        base64.b64encode(payload).decode(),
        base64.b64encode(signature).decode(),
    )
    write_tar(chia.folder / "forged.tar", {"seal.json": json.dumps(envelope).encode(), "journal.jsonl": journal})
