"""Real git repositories for workspaces."""

import subprocess


class Repository:
    def __init__(self, chia, files, name="repo"):
        self.chia, self.name, self.path = chia, name, chia.folder / name
        self.write(files)
        self.git("init", "-q", "-b", "main")
        self.commit()

    def write(self, files):
        for path, content in files.items():
            self.chia.write(f"{self.name}/{path}", content)

    def git(self, *words, text=True):
        identity = [
            "-c",
            "user.name=tester",
            "-c",
            "user.email=tester@example.com",
            "-c",
            "core.quotePath=false",
            "-c",
            "gc.auto=0",
        ]
        user = self.chia.launcher.user
        options = {"user": user.pw_uid, "group": user.pw_gid} if user else {}
        done = subprocess.run(
            ["git", *identity, *words], cwd=self.path, env=self.chia.env, capture_output=True, text=text, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    def commit(self, message="first"):
        self.git("add", "-A")
        self.git("commit", "-qm", message)

    def state(self):
        """Every file of the checkout, with those of .git."""
        return {path: (path.lstat().st_mtime_ns, path.read_bytes()) for path in self.path.rglob("*") if path.is_file()}
