"""A PyPI index and an npm registry on loopback, with projects made on the spot."""

import base64
import hashlib
import io
import json
import tarfile
import textwrap
import zipfile

from .server import Server


def archive(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            content, entry = textwrap.dedent(text).encode(), tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
        for name, target in dict(links).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()


def wheel_files(name, version, code, needs=(), tag="py3-none-any"):
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}.py": code or f"VERSION = {version!r}\ndef main(): print('{name}', VERSION)\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        + "".join(f"Requires-Dist: {need}\n" for need in needs),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name}-tool = {name}:main\n",
        f"{info}/RECORD": "",
    }


# It imports a build tool from the index, runs the test's code, and puts what that found into the wheel.
BACK_END = """
import zipfile, tool
found = None
{code}
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(folder + "/{file}", "w") as wheel:
        for name, text in {files!r}.items():
            wheel.writestr(name, text + (f"FOUND = {{found!r}}" if name.endswith(".py") else ""))
    return "{file}"
"""


class Registry(Server):
    def __init__(self, certificates=None):
        super().__init__(certificates, self.serve)
        self.files, self.hashes, self.packuments, self.login = {}, {}, {}, None

    def serve(self, exchange):
        path = exchange.path.replace("%2f", "/").strip("/")
        if self.login and exchange.headers["authorization"] != self.login:
            return exchange.reply(b"who?", 401)
        if path.startswith("files/") and path[6:] in self.files:
            return exchange.reply(self.files[path[6:]])
        if path in self.packuments:
            return exchange.reply(self.packuments[path])
        names = [name for name in self.hashes if path == "simple/" + name.split("-")[0]]
        page = "".join(f'<a href="{self.url}/files/{name}#sha256={self.hashes[name]}">{name}</a>' for name in names)
        exchange.reply(page.encode(), 200 if names else 404, {"content-type": "text/html"})

    def settings(self, **section):
        egress = {"ca_files": [self.certificates / "ca.pem"]} if self.certificates else {}
        return {"registries": {"pypi": f"{self.url}/simple", "npm": self.url}, "egress": egress, **section}

    def add(self, name, content):
        self.files[name], self.hashes[name] = content, hashlib.sha256(content).hexdigest()
        return self.hashes[name]

    def wheel(self, name, version="1.0", code=None, needs=(), tag="py3-none-any", extra=()):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as wheel:
            for path, text in (wheel_files(name, version, code, needs, tag) | dict(extra)).items():
                wheel.writestr(path, text)
        return self.add(f"{name}-{version}-{tag}.whl", buffer.getvalue())

    def source(self, name, code="", needs=(), extra=(), links=()):
        self.wheel("tool")
        back_end = BACK_END.format(
            code=textwrap.dedent(code), file=f"{name}-1.0-py3-none-any.whl", files=wheel_files(name, "1.0", None, needs)
        )
        project = '[build-system]\nrequires = ["tool"]\nbuild-backend = "back"\nbackend-path = ["."]\n'
        files = {f"{name}-1.0/pyproject.toml": project, f"{name}-1.0/back.py": back_end, **dict(extra)}
        return self.add(f"{name}-1.0.tar.gz", archive(files, links))

    def module(self, name, code="module.exports = 42", files=(), **fields):
        described = {"name": name, "version": "1.0.0", **fields}
        content = {"package.json": json.dumps(described), "index.js": code, **dict(files)}
        file = name.replace("/", "-") + ".tgz"
        self.files[file] = archive({f"package/{path}": text for path, text in content.items()})
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(self.files[file]).digest()).decode()
        version = described | {"dist": {"tarball": f"{self.url}/files/{file}", "integrity": integrity}}
        self.packuments[name] = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
