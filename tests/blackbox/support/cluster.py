"""Namespaces of the lab's cluster, each with an account that has only the documented Role."""

import json
import os
import re
import secrets
import subprocess
from pathlib import Path

DOCS = Path(__file__).resolve().parents[3] / "docs/kubernetes.md"


def documented(kind):
    """The YAML block of docs/kubernetes.md that declares this kind."""
    return next(
        block for block in re.findall(r"```yaml\n(.*?)```", DOCS.read_text(), re.S) if f"kind: {kind}\n" in block
    )


def kubectl(*words, stdin=None, check=True):
    command = [os.environ["LAB_KUBECTL"], "--kubeconfig", os.environ["LAB_KUBECONFIG"], *words]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr
    return done.stdout.strip()


class Namespace:
    def __init__(self, folder, level="baseline", role=None):
        self.name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": level}
        account = {"kind": "ServiceAccount", "name": "openchia", "namespace": self.name}
        objects = [
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}},
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "openchia"}},
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "RoleBinding",
                "metadata": {"name": "openchia"},
                "roleRef": {"kind": "Role", "name": "openchia"},
                "subjects": [account],
            },
        ]
        self.apply(*objects, role or documented("Role"))
        self.settings = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
        self.settings["users"][0]["user"] = {"token": self("create", "token", "openchia", "--duration=4h")}
        self.settings["contexts"][0]["context"]["namespace"] = self.name
        self.kubeconfig = folder / f"{self.name}.json"
        self.kubeconfig.write_text(json.dumps(self.settings))

    def __call__(self, *words, **options):
        return kubectl("-n", self.name, *words, **options)

    def apply(self, *objects):
        texts = [text if isinstance(text, str) else json.dumps(text) for text in objects]
        self("create", "-f", "-", stdin="".join(f"---\n{text}\n" for text in texts))

    def pods(self, selector="app.kubernetes.io/name=openchia"):
        return json.loads(self("get", "pods", "-l", selector, "-o", "json"))["items"]

    def close(self):
        kubectl("delete", "namespace", self.name, "--wait=false")
