"""Programs that know nothing of openchia work unchanged."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import lab

PYTHON = {
    "pools and semaphores": """
import concurrent.futures as futures, multiprocessing as mp
from multiprocessing import shared_memory
if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with mp.get_context(method).Pool(2) as pool:
            assert pool.map(abs, [-1, -2]) == [1, 2]
    with mp.Manager() as manager, mp.Semaphore(), futures.ThreadPoolExecutor(32) as threads:
        assert manager.dict(a=1)["a"] == 1 and sum(threads.map(abs, range(100))) == 4950
    memory = shared_memory.SharedMemory(create=True, size=4096)
    memory.close(), memory.unlink()
""",
    "event loops and own servers": """
import asyncio
async def main():
    async def greet(reader, writer):
        writer.write(b"hi"), writer.close()
    await asyncio.start_server(greet, "0.0.0.0", 8080), await asyncio.start_unix_server(greet, "/tmp/own.sock")
    for connecting in [asyncio.open_connection("localhost", 8080), asyncio.open_unix_connection("/tmp/own.sock")]:
        reader, writer = await connecting
        assert await reader.read() == b"hi"
    child = await asyncio.create_subprocess_exec("sh", "-c", "exit 3")
    assert await child.wait() == 3 and await asyncio.to_thread(abs, -1) == 1
asyncio.run(main())
""",
    "a login": """
import getpass, locale, os, pathlib, pwd, socket, sqlite3, sys, tempfile, time
assert getpass.getuser() == pwd.getpwuid(os.getuid()).pw_name
(pathlib.Path.home() / ".rc").write_text("é")
assert locale.setlocale(locale.LC_ALL, "") == "C.UTF-8" and time.tzname[0] == "UTC"
assert socket.gethostname() == "sandbox" and socket.gethostbyname("sandbox").startswith("127.")
for path in ["/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/null"]:
    open(path, "w").close()
assert open("/dev/stdin").read() == "" and len(open("/dev/urandom", "rb").read(8)) == 8
sqlite3.connect(tempfile.mkdtemp() + "/db").executescript("pragma journal_mode=wal; create table t(a)")
""",
    "renames and links": """
import os, shutil
for root in ["/tmp", "/out", "/workspace", "/dev/shm"]:
    os.makedirs(root + "/a"), os.makedirs(root + "/b"), open(root + "/a/f", "w").close()
    os.rename(root + "/a/f", root + "/b/f"), os.link(root + "/b/f", root + "/a/g"), os.rename(root + "/a", root + "/b/a")
shutil.move("/tmp/b/f", "/out/moved")
""",
    "terminals": """
import os, pty, termios
pid, terminal = pty.fork()
if pid == 0:
    os.execvp("sh", ["sh", "-c", "test -t 0 && echo on a tty >/dev/tty"])
termios.tcsetwinsize(terminal, (24, 80))
assert b"on a tty" in os.read(terminal, 100) and os.waitpid(pid, 0)[1] == 0
""",
    "signals start at their defaults": """
import subprocess
status = subprocess.check_output(["cat", "/proc/self/status"], text=True)
assert "SigBlk:\\t0000000000000000" in status and "SigIgn:\\t0000000000000000" in status
""",
    "strict certificate checks": """
import socket, ssl
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
assert len(context.get_ca_certs()) == 1
context.wrap_socket(socket.create_connection(("blocked.example", 443)), server_hostname="blocked.example")
assert open("/etc/pki/tls/certs/ca-bundle.crt").read() == open("/etc/ssl/certs/ca-certificates.crt").read()
""",
}


@pytest.mark.parametrize("name", PYTHON)
def test_python(each, name):
    each.package(PYTHON[name] + "\nif __name__ == '__main__': print('fine')", approve=False)
    assert each("run", "package").out == "fine\n"


def test_node(each):
    lab.need(each.launcher.takes_an_image or shutil.which("node"), "Node")
    script = """
        const { Worker } = require("worker_threads"), http = require("http");
        const server = http.createServer((_, response) => response.end("served")).listen(3000, "127.0.0.1", async () => {
          const text = await (await fetch("http://127.0.0.1:3000")).text();
          new Worker("require('worker_threads').parentPort.postMessage(7)", { eval: true }).on("message", (number) => {
            console.log(text, number, require("child_process").execSync("echo child").toString().trim(), require("os").userInfo().uid > 0);
            process.exit();
          });
        });"""
    assert each("exec", "--", "node", "-e", script).out == "served 7 child true\n"


def test_shell(each):
    script = "yes | head -n2 | awk '{print NR}' >/tmp/n; cat <(cat /tmp/n) & wait; cp /bin/echo /tmp/e; /tmp/e ran >/dev/stdout"
    assert each("exec", "--", "bash", "-c", script).out == "1\n2\nran\n"


def test_a_native_program_in_the_package(each):
    lab.need(Path("/bin/busybox").exists(), "a static busybox")
    each.write("package/busybox", Path("/bin/busybox").read_bytes(), 0o755)
    each.write("package/script", "#!/usr/bin/env sh\n./busybox echo native\n", 0o755)
    each.package(command=["./script"], approve=False)
    assert each("run", "package").out == "native\n"


def test_arguments_arrive_unchanged(each):
    words = [b"$HOME", b"%h %%", b"two  words", b"\xff\xfe", b"", b"a\nb", b"'\"\\", b"--json"]
    script = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.argv[1:])))"
    assert each("exec", "--", "python3", "-c", script, *words).raw == b"\0".join(words)


def test_streams_pass_byte_for_byte(each):
    content = os.urandom(3_000_000)
    assert each("exec", "--", "cat", stdin=content).raw == content
    assert each("logs", "last").raw == content
    assert each.sh("echo out; echo err >&2", "--quiet").err == "err\n"


def test_an_unread_stdin_does_not_hold_the_run(each):
    process = each.start("exec", "--", "true", stdin=subprocess.PIPE)
    assert process.wait(60 * lab.SLOWNESS) == 0
    each.finish(process)


def test_a_venv_is_exposed_alone(chia):
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", chia.folder / "project/venv"], check=True)
    secret = chia.write("project/.env", "private")
    source = f"import os, sys; print(sys.prefix, os.path.exists({str(secret)!r}))"
    assert (
        chia.python(source, env={"PATH": f"{chia.folder}/project/venv/bin"}).out
        == f"{chia.folder}/project/venv False\n"
    )


@pytest.mark.parametrize(
    ("root", "marker"),
    [
        (".nvm/versions/node/v22.1.0", "include/node/node.h"),
        ("miniconda3/envs/work", "conda-meta/history"),
        (".local/share/uv/python/cpython-3.13", "lib/python3.13/os.py"),
    ],
)
def test_an_installation_is_found_behind_a_link(chia, root, marker):
    chia.write(f"{root}/{marker}", "")
    tool = chia.write(f"{root}/bin/tool", f"#!/bin/sh\nls -A {chia.folder}/{root}/..", 0o755)
    chia.write(f"{root}/../sibling", "private")
    chia.write(".local/bin/other", "private")
    (chia.folder / ".local/bin/tool").symlink_to(tool)
    assert chia("exec", "--", "tool", env={"PATH": f"{chia.folder}/.local/bin"}).out == f"{os.path.basename(root)}\n"
    assert str(chia.folder / root) in chia.evidence()["runtime"]["host"]["observed"]


def test_a_pyenv_shim_leads_to_the_selected_version(chia):
    chia.write(".pyenv/shims/tool", "#!/bin/sh\necho shim", 0o755)
    for version in ["3.11.2", "3.11.10", "3.12.1"]:
        chia.write(f".pyenv/versions/{version}/lib/python3/os.py", "")
        chia.write(f".pyenv/versions/{version}/bin/tool", f"#!/bin/sh\necho {version}", 0o755)
    chia.write(".pyenv/version", "3.12.1\n")
    chia.env["PATH"] = f"{chia.folder}/.pyenv/shims"
    assert chia("exec", "--", "tool").out == "3.12.1\n"
    chia.write(".python-version", "3.11\r\n")
    assert chia("exec", "--", "tool").out == "3.11.10\n"


@pytest.mark.parametrize("parent", [".local", ".cargo"])
def test_a_shared_parent_is_never_exposed_on_a_guess(chia, parent):
    chia.write(f"{parent}/lib/python3.11/os.py", "")
    chia.write(f"{parent}/credentials", "private")
    tool = chia.write(f"{parent}/bin/tool", f"#!/bin/sh\nls {chia.folder}/{parent}", 0o755)
    chia.env["PATH"] = str(tool.parent)
    assert f"runtimes: [{tool}]" in chia("exec", "--", "tool", code=125).err
    chia.config(runtimes=[f"~/{parent}/bin/tool"])
    assert chia("exec", "--", "tool").out == "bin\n"


def test_a_runtime_that_holds_the_store_is_refused(chia):
    chia.config(runtimes=["~"])
    assert "would show" in chia("exec", "--", "true", code=125).err


def test_evidence_has_the_digests_of_the_executable_and_its_libraries(chia):
    chia("exec", "--", "cat", "/dev/null")
    files = chia.evidence()["runtime"]["host"]["files"]
    assert files["/usr/bin/cat"] == "sha256:" + hashlib.sha256(Path("/usr/bin/cat").read_bytes()).hexdigest()
    assert any("libc.so" in path for path in files)
