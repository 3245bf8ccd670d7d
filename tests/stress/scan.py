"""Counts what the scan finds in popular packages, which are taken to be harmless."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from support import lab
from support.chia import Chia

PYPI = """requests urllib3 click jinja2 flask django pydantic httpx rich pytest sqlalchemy pyyaml cryptography paramiko
botocore openai anthropic setuptools pillow numpy pygments babel sphinx tornado boto3 markdown bleach nltk werkzeug
beautifulsoup4"""
NPM = """express lodash react axios chalk commander typescript eslint webpack jsonwebtoken zod dotenv ws moment vue yargs
uuid rxjs openai prettier marked highlight.js validator dayjs undici jquery d3 core-js acorn yaml"""
# These are what the scan says they are.
TRUE_FINDINGS = {("private-key", "vendored/tornado/test/test.key")}


def fetch(ecosystem, name, folder):
    if ecosystem == "pypi":
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--only-binary", ":all:"]
        subprocess.run([*command, "--target", folder, name], check=True, capture_output=True)
    else:
        packed = subprocess.check_output(["npm", "pack", "--silent", name], cwd=folder, text=True).strip()
        subprocess.run(["tar", "-xf", packed], cwd=folder, check=True)
        (folder / packed).unlink()


total, files, false_alarms = Counter(), 0, 0
for ecosystem, names in [("pypi", PYPI), ("npm", NPM)]:
    for name in names.split():
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            chia = Chia(os.environ["OPENCHIA"], Path(folder), lab.launcher("native"))
            chia.package(command=["true"], dependencies="none", approve=False)
            (vendored := chia.folder / "package/vendored").mkdir()
            fetch(ecosystem, name, vendored)
            files += sum(path.is_file() for path in vendored.rglob("*"))
            findings = chia.json("show", "package")["findings"]
        total.update((it["severity"], it["rule"]) for it in findings)
        print(ecosystem, name, json.dumps(Counter(it["rule"] for it in findings)), flush=True)
        for finding in findings:
            if finding["severity"] == "critical":
                print("  critical:", finding)
                false_alarms += (finding["rule"], finding["file"]) not in TRUE_FINDINGS
print(f"{len(PYPI.split() + NPM.split())} packages, {files:,} files")
for (severity, rule), count in sorted(total.items()):
    print(f"  {severity} {rule}: {count}")
sys.exit(f"{false_alarms} critical false alarms" if false_alarms else 0)
