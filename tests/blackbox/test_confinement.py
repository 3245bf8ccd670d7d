"""Promises 1, 2 and 7: what the program can read, write and reach. Every target is one that the test set up."""

import ctypes
import json
import os
import socket
import subprocess

import pytest
from support import lab

ATTEMPT = """
import ctypes, errno, json, os, resource, socket
def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]
    except ValueError:
        return "EPERM"
"""


def test_reads_only_its_package_inputs_and_runtime(each):
    secret = each.write("secret.txt", "private")
    each.write("data/a.txt", "from a folder")
    each.write("one.txt", "from a file")
    each.package(f"""{ATTEMPT}
print(open("/inputs/data/a.txt").read(), open("/inputs/one").read(), "import" in open("/package/main.py").read())
for path in [{str(secret)!r}, {str(each.home / "signing-key.pem")!r}, "/proc/1/root{secret}"]:
    assert fails(open, path), path
assert "TEST_TOKEN" not in os.environ and "OPENCHIA_HOME" not in os.environ
""")
    assert (
        each("run", "package", "--input", "data=data", "--input", "one=one.txt").out
        == "from a folder from a file True\n"
    )


def test_writes_only_scratch(each):
    each.write("data/a.txt", "original")
    each.write("one.txt", "original")
    each.package(f"""{ATTEMPT}
for folder in ["/tmp", "/dev/shm", "/out", "/workspace", os.environ["HOME"]]:
    open(folder + "/new", "w").write("x")
for folder in ["/", "/package", "/inputs", "/inputs/data", "/etc", "/etc/ssl/certs", "/usr", "/dev", "/run/openchia/python"]:
    assert fails(open, folder + "/new", "w"), folder
    assert fails(os.mkdir, folder + "/new"), folder
for file in ["/package/main.py", "/inputs/data/a.txt", "/inputs/one", "/usr/bin/env"]:
    for action in [(open, file, "a"), (os.chmod, file, 0o777), (os.utime, file), (os.truncate, file, 0), (os.remove, file)]:
        assert fails(*action), action
""")
    each("run", "package", "--input", "data=data", "--input", "one=one.txt")
    assert not os.path.exists("/dev/shm/new") and (each.folder / "data/a.txt").read_text() == "original"


def test_reaches_no_host_listener_or_socket(each):
    path, name = each.folder / "host.sock", f"\0openchia-test-{each.folder.name}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as unix,
        socket.socket(socket.AF_UNIX) as abstract,
    ):
        for listener, address in [(unix, str(path)), (abstract, name)]:
            listener.bind(address)
            listener.listen()
        path.chmod(0o777)
        probe = f"""{ATTEMPT}
targets = [(socket.AF_INET, {tcp.getsockname()!r}), (socket.AF_UNIX, {str(path)!r}), (socket.AF_UNIX, {name!r})]
print([fails(socket.socket(family).connect, address) is None for family, address in targets])
"""
        assert subprocess.check_output(["python3", "-c", probe], text=True) == "[True, True, True]\n"
        assert each.python(probe).out == "[False, False, False]\n"


def test_sees_no_host_process_and_no_other_sandbox(each):
    neighbour = each.start(
        "exec",
        "--",
        "python3",
        "-c",
        "import socket, time; s = socket.create_server(('127.0.0.1', 7777)); open('/tmp/mine', 'w'); print(flush=True); time.sleep(600)",
    )
    neighbour.stdout.readline()
    each.python(f"""{ATTEMPT}
assert sorted(name for name in os.listdir("/proc") if name.isdigit()) == sorted(["1", str(os.getpid())])
assert fails(os.kill, {neighbour.pid}, 0) == "ESRCH"
assert fails(socket.create_connection, ("127.0.0.1", 7777)) == "ECONNREFUSED"
assert not os.path.exists("/tmp/mine")
""")
    neighbour.terminate()
    each.finish(neighbour, 130)


def test_cannot_touch_the_worker(each):
    out = each.python(f"""{ATTEMPT}
assert sorted(os.listdir("/proc/self/fd")) == ["0", "1", "2", "3"]
for path in ["/proc/1/fd/0", "/proc/1/fd/1", "/proc/1/mem", "/proc/1/environ"]:
    assert fails(open, path, "rb"), path
assert fails(open, "/proc/1/oom_score_adj", "w")
assert ctypes.CDLL(None).ptrace(16, 1, 0, 0) == -1
assert fails(resource.prlimit, 1, resource.RLIMIT_NOFILE, (1, 1)) == "EPERM"
assert fails(os.setpriority, os.PRIO_PROCESS, 1, 19) == fails(os.setpriority, os.PRIO_USER, 0, 19) == "EPERM"
assert fails(os.sched_setscheduler, 1, os.SCHED_IDLE, os.sched_param(0)) == "EPERM"
os.setpriority(os.PRIO_PROCESS, 0, 5)
resource.prlimit(0, resource.RLIMIT_NOFILE, (100, 100))
for signal in range(1, 32):
    fails(os.kill, 1, signal)
print("the worker lives")
""").out
    assert out == "the worker lives\n" and each.evidence()["status"] == "succeeded"


def test_has_no_privileges_and_gets_errnos(each):
    each.python(f"""{ATTEMPT}
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\\t" in line)
assert all(int(status[key], 16) == 0 for key in ["CapEff", "CapPrm", "CapBnd", "CapAmb"])
assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2") and os.getuid() != 0
libc = ctypes.CDLL(None, use_errno=True)
def failure(result):
    return result == -1 and errno.errorcode[ctypes.get_errno()]
assert failure(libc.unshare(0x10000000)) == "EPERM"
assert failure(libc.mount(b"x", b"/tmp", b"tmpfs", 0, None)) == "EPERM"
clone3, io_uring_setup, unknown = 435, 425, 999
for number in [clone3, io_uring_setup, unknown]:
    assert failure(libc.syscall(number, 0, 0)) == "ENOSYS", number
assert fails(socket.socket, socket.AF_VSOCK) == "EAFNOSUPPORT" and not fails(socket.socket, socket.AF_INET)
assert fails(os.sched_setaffinity, 0, [0]) == "EPERM"
assert fails(os.memfd_create, "hidden") == "ENOSYS"
""")


def test_evidence_says_who_saw_each_protection(each):
    each("exec", "--", "true")
    evidence = each.evidence()
    facts = evidence["protections"]
    assert evidence["executor"] == each.launcher.executor
    assert facts["network"] == {
        "value": "loopback only",
        "source": "reported" if each.launcher.namespace else "inspected",
    }
    assert facts["seccomp"]["source"] == ("reported" if each.launcher.takes_an_image else "inspected")
    assert int(facts["landlock_abi"]["value"]) >= 2 and "(uid 0)" not in facts["user"]["value"]
    assert set(evidence["enforcement"]) == set(evidence["limits"]) and set(evidence["enforcement"].values()) <= {
        "kernel",
        "sampled",
    }
    if each.launcher.is_container or (each.launcher.executor == "systemd" and os.environ.get("LAB_DELEGATED")):
        assert evidence["enforcement"]["memory"] == evidence["enforcement"]["processes"] == "kernel"


def test_landlock_uses_all_that_the_kernel_has(chia):
    abi = ctypes.CDLL(None).syscall(444, None, 0, 1)
    # /proc is a writable mount and this file is the program's own, so only Landlock refuses.
    assert (
        chia.python(f"{ATTEMPT}\nprint(fails(open, '/proc/self/comm', 'w'), fails(os.kill, 1, 0))").out
        == f"EACCES {'EPERM' if abi >= 6 else None}\n"
    )
    assert chia.evidence()["protections"]["landlock_abi"]["value"] == str(abi)


def test_a_missing_protection_stops_the_run_before_the_program(each):
    each.config(min_landlock_abi=999)
    refused = each.sh("echo ran", code=125)
    assert refused.out == "" and "Landlock ABI" in refused.err and "999 is required" in refused.err
    each.config(min_landlock_abi=2)
    assert each.sh("echo ran").out == "ran\n"


def test_the_operator_can_insist_on_cgroups(each):
    each("exec", "--", "true")
    enforcement = each.evidence()["enforcement"]
    has_cgroup = enforcement["memory"] == enforcement["processes"] == "kernel"
    each.config(require_cgroups=True)
    result = each.sh("echo ran", code=0 if has_cgroup else 125)
    assert result.out == "ran\n" if has_cgroup else "require_cgroups" in result.err


def test_a_descriptor_left_open_by_the_caller_stays_outside(chia):
    with open(chia.write("secret.txt", "private")) as file:
        out = chia.python("import os; print(len(os.listdir('/proc/self/fd')))", pass_fds=[file.fileno()]).out
    assert out == "4\n"


@pytest.mark.parametrize("at", ["/package", "/inputs/data"])
def test_a_changed_snapshot_is_refused_and_then_rebuilt(chia, at):
    chia.write("data/a.txt", "true")
    chia.package("print(open('/inputs/data/a.txt').read())")
    chia("run", "package", "--input", "data=data")
    evidence = chia.evidence()
    digest, name = (
        (evidence["package"], "main.py") if at == "/package" else (evidence["inputs"][0]["snapshot"], "a.txt")
    )
    stored = chia.home / "snapshots/1" / digest.removeprefix("sha256:") / name
    stored.chmod(0o644)
    stored.write_text("print('forged')")
    refused = chia("run", "package", "--input", "data=data", code=125)
    assert refused.out == "" and "does not match" in refused.err
    assert chia("run", "package", "--input", "data=data").out == "true\n"


def test_without_user_namespaces_nothing_runs(chia):
    lab.need(os.path.exists("/usr/bin/unshare"), "unshare")
    # The limit is set in a user namespace of the test's own, so the machine's is untouched.
    script = 'echo 1 > /proc/sys/user/max_user_namespaces; exec unshare --map-user=1000 --map-group=1000 "$@"'
    command = ["unshare", "-r", "sh", "-c", script, "sh", chia.executable]
    refused = subprocess.run([*command, "exec", "--", "echo", "ran"], env=chia.env, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (125, "") and "cannot create user namespaces" in refused.stderr
    env = chia.env | {"DOCKER_HOST": f"unix://{chia.folder}/absent.sock", "XDG_RUNTIME_DIR": str(chia.folder)}
    doctor = subprocess.run([*command, "doctor", "--json"], env=env, capture_output=True)
    native = next(check for check in json.loads(doctor.stdout)["checks"] if check["name"] == "native")
    assert native["status"] == "problem" and "max_user_namespaces" in native["fix"]
