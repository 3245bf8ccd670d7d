"""What only the kubernetes launcher does. The conformance table holds the rest."""

import base64
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest
from support import lab
from support.chia import processes_with, wait_for
from support.cluster import documented, kubectl
from support.relay import Relay
from support.service import Served

SMALL = {"memory": "64MiB", "cpus": 1}
BUSYBOX = "lab.invalid/busybox:1"


@pytest.fixture
def in_own_namespace(commons, make_chia):
    made = []

    def make(*arguments, role=None, **settings):
        made.append(lab.new_namespace(commons, *arguments, role=role))
        return make_chia(lab.in_namespace(made[-1], **settings))

    yield make
    for namespace in made:
        namespace.close()


@pytest.fixture
def pods(in_own_namespace):
    return in_own_namespace()


def assert_nothing_is_left(chia):
    namespace = chia.launcher.namespace
    assert not namespace.pods()
    wait_for(
        lambda: not namespace("get", "configmaps", "-l", "app.kubernetes.io/name=openchia"), "the ConfigMaps to go"
    )
    chia("runs")
    assert not list((chia.home / "live").iterdir())


def refusal(chia, *flags, **options):
    began = time.monotonic()
    refused = chia.sh("echo ran", *flags, code=125, **options)
    assert refused.out == "" and time.monotonic() - began < 45 and chia.evidence()["status"] == "failed"
    assert_nothing_is_left(chia)
    return refused.err


def start_sleeper(chia, *flags):
    process = chia.start("exec", *flags, "--", "sh", "-c", f"echo up; sleep 600; : {chia.folder.name}")
    assert process.stdout.readline() == b"up\n"
    return process


def through(chia, *meddle):
    relay = Relay(chia.launcher.namespace, *meddle)
    chia.env["KUBECONFIG"] = str(chia.write("relayed.json", relay.kubeconfig))
    return relay


def with_kubeconfig(chia, cluster=None, user=None):
    settings = json.loads(json.dumps(chia.launcher.namespace.settings))
    settings["clusters"][0]["cluster"] |= cluster or {}
    settings["users"][0]["user"] = user or settings["users"][0]["user"]
    return {"KUBECONFIG": str(chia.write("changed.json", json.dumps(settings)))}


def write_batch(chia, tasks):
    chia.write("batch.yaml", json.dumps({"name": "many", "tasks": tasks}))


def test_a_program_cannot_reach_a_listener_that_a_plain_pod_can(pods):
    namespace, plain = pods.launcher.namespace, ["--image", BUSYBOX, "--restart=Never"]
    namespace("run", "listener", *plain, "--", "nc", "-ll", "-p", "7000", "-e", "echo", "reached")
    namespace("wait", "pod/listener", "--for=condition=Ready", "--timeout=60s")
    probe = ["nc", "-w", "3", namespace("get", "pod/listener", "-o", "jsonpath={.status.podIP}"), "7000"]
    namespace("run", "plain", *plain, "--", *probe)
    wait_for(lambda: namespace("logs", "plain", check=False) == "reached", "the plain pod's answer", 60)
    confined = pods("exec", "--image", BUSYBOX, "--", *probe, code=1)
    assert confined.out == "" and "Network is unreachable" in confined.err


def test_the_pod_is_as_the_operator_asks_and_the_cluster_learns_nothing(pods, api, token):
    namespace, name = pods.launcher.namespace, pods.launcher.namespace.name
    kubectl("create", "-f", "-", stdin=json.dumps({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": "runc"}))  # fmt: skip
    toleration = {"key": "agents", "operator": "Exists", "effect": "NoSchedule"}
    settings = {"node_selector": {"kubernetes.io/hostname": "lab"}, "tolerations": [toleration], "runtime_class": name}
    settings |= {"image_pull_secrets": "login", "cpu_request_percent": 10, "context": "lab", "namespace": name}
    pods.config(kubernetes=settings, egress=api.egress())
    words = {kind: secrets.token_hex(8) for kind in ["input", "argument", "variable", "body"]}
    api.answer = lambda exchange: exchange.reply(body=words["body"].encode())
    pods.write("data.txt", words["input"])
    script = f'cat /inputs/data; echo "$0 $WORD" >&2; curl -s {api.url}/v1/x; echo; sleep 600'
    pods.package(command=["sh", "-c", script, words["argument"]], env={"WORD": words["variable"]}, limits=SMALL, egress_allowlist=[api.rule(credential="token")])  # fmt: skip
    process = pods.start("run", "package", "--input", "data=data.txt")
    assert process.stdout.readline().decode() == words["input"] + words["body"] + "\n"

    assert api.seen[0].headers["authorization"] == f"Bearer {token}"
    (pod,) = namespace.pods()
    spec, sandbox = pod["spec"], pod["spec"]["containers"][0]
    assert sandbox["resources"] == {"limits": {"cpu": "1", "memory": "67108864"}, "requests": {"cpu": "100m", "memory": "67108864"}}  # fmt: skip
    assert spec["nodeSelector"]["kubernetes.io/hostname"] == "lab" and toleration in spec["tolerations"]
    assert (spec["imagePullSecrets"], spec["runtimeClassName"]) == ([{"name": "login"}], name)
    assert 3600 < spec["activeDeadlineSeconds"] < 3 * 3600 and "serviceAccountToken" not in json.dumps(spec)
    assert namespace("logs", pod["metadata"]["name"], "--all-containers") == ""
    logs = Path(os.environ["LAB_KUBECONFIG"]).parent.glob("*.log")
    known = namespace("get", "pods,configmaps,secrets,events", "-o", "json") + "".join(log.read_text() for log in logs)
    assert pod["metadata"]["name"] in known and not [word for word in [token, *words.values()] if word in known]

    process.terminate()
    pods.finish(process, 130)
    evidence = pods.evidence()
    shown = {key: fact["value"] for key, fact in evidence["protections"].items() if fact["source"] == "inspected"}
    assert (shown["namespace"], shown["node"], shown["runtime_class"]) == (name, "lab", name)
    assert shown["cluster"].startswith("lab at 127.0.0.1:") and "network" not in shown
    assert evidence["runtime"]["image"]["digest"] == pod["status"]["containerStatuses"][0]["imageID"]
    assert_nothing_is_left(pods)


def test_any_image_runs_and_gives_only_its_variables(pods):
    assert pods("exec", "--image", "lab.invalid/musl:1", "--", "hello").out == "musl\n"
    script = 'echo "$FROM_IMAGE$KUBERNETES_SERVICE_HOST"; ls /data; touch /data/new'
    assert pods.sh(script, "--image", "lab.invalid/unruly:1", code=1).out == "yes\n"


def test_a_manifests_image_is_pinned_with_no_engine(pods):
    pods.package(command=["echo", "pinned"], image=BUSYBOX)
    assert pods("run", "package").out == "pinned\n"
    lock, digest = pods.folder / "package/openchia.lock", pods.evidence()["runtime"]["image"]["digest"]
    assert digest in lock.read_text()
    lock.write_text(lock.read_text().replace(digest, "sha256:" + "0" * 64))
    pods("approve", "package", "--yes")
    refused = pods("run", "package", code=125)
    assert refused.out == "" and f"is {digest}, and not sha256:000" in refused.err
    assert_nothing_is_left(pods)


def test_auto_and_doctor_leave_a_cluster_alone_unless_it_is_named(pods):
    calls = []
    through(pods, lambda line, body: calls.append(line) or body)
    auto = {"OPENCHIA_RUN_EXECUTOR": "auto", "DOCKER_HOST": f"unix://{pods.folder}/absent.sock"}
    pods("exec", "--image", BUSYBOX, "--", "true", env=auto, code=125)
    assert "kubernetes" not in pods("doctor", env=auto).out and not calls
    checks = {check["name"]: check for check in pods.json("doctor", "--executor", "kubernetes", env=auto)["checks"]}
    assert checks["kubernetes"]["status"] == checks["kubernetes permissions"]["status"] == "ok"
    assert "node lab" in checks["kubernetes"]["detail"] and pods.home_id() in checks["store"]["detail"]


def test_doctor_names_each_missing_permission(in_own_namespace):
    chia = in_own_namespace(role=documented("Role").replace(" watch,", "").replace("[create, get]", "[create]"))
    assert chia("kubernetes", "role").out == documented("Role")
    assert json.loads(chia("kubernetes", "seccomp").out) == json.loads(
        (lab.ROOT / "policies/pod-seccomp.json").read_text()
    )
    assert "may not: watch pods, get pods/exec\n" in chia("doctor", code=1).out
    assert "cannot watch resource" in refusal(chia)


def test_an_unreachable_cluster_and_an_expired_login(pods, commons):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = with_kubeconfig(pods, {"server": f"https://127.0.0.1:{silent.getsockname()[1]}"})
        assert "no answer came in 10 s" in refusal(pods, env=env)
    assert "Connection refused" in refusal(pods, env=env)
    stranger = {"certificate-authority-data": base64.b64encode((commons / "ca.pem").read_bytes()).decode()}
    for change in [stranger, {"tls-server-name": "other.invalid"}]:
        assert "invalid peer certificate" in refusal(pods, env=with_kubeconfig(pods, change))
    said = refusal(pods, env=with_kubeconfig(pods, user={"token": "expired"}))
    assert "Unauthorized" in said and "renew the login" in said
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "interactiveMode": "Never"}
    plugin["args"] = ["-c", "echo half-a-token; echo your session has expired >&2; exit 1"]
    said = refusal(pods, env=with_kubeconfig(pods, user={"exec": plugin}))
    assert "your session has expired" in said and "half-a-token" not in said
    said = refusal(pods, env={"KUBECONFIG": str(pods.write("broken.yaml", "users: [{user: {token: a-secret}}\n"))})
    assert "cannot use the kubeconfig" in said and "a-secret" not in said
    assert "there is no kubeconfig" in refusal(pods, env={"KUBECONFIG": ""})


def test_a_login_that_expires_midway_is_renewed(pods):
    token = pods.launcher.namespace.settings["users"][0]["user"]["token"]
    answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": token}}
    plugin = {
        "apiVersion": answer["apiVersion"],
        "command": "sh",
        "args": ["-c", f"echo >>logins; echo '{json.dumps(answer)}'"],
    }
    refusals = [401]
    relay = through(pods, lambda line, body: refusals.pop() if line.startswith("POST") and refusals else body)
    cluster = json.loads(relay.kubeconfig)["clusters"][0]["cluster"]
    assert pods.sh("echo ran", env=with_kubeconfig(pods, cluster, {"exec": plugin})).out == "ran\n"
    assert not refusals and len((pods.folder / "logins").read_text()) >= 2


def test_a_missing_image(pods):
    said = refusal(pods, "--image", "lab.invalid/absent:1")
    assert "ErrImageNeverPull" in said and 'add "lab.invalid" to openchia.registries.images' in said
    # The node's own loopback, where nothing listens.
    pods.config(registries={"images": ["localhost:1"]})
    said = refusal(pods, "--image", "localhost:1/absent:1")
    assert "connection refused" in said and "image_pull_secrets" in said


def test_a_restricted_namespace_needs_the_profile(in_own_namespace):
    chia = in_own_namespace("restricted")
    said = refusal(chia)
    assert 'violates PodSecurity "restricted' in said and "openchia kubernetes seccomp" in said
    chia.config(kubernetes={"seccomp_profile": "absent.json"})
    assert "cannot load seccomp profile" in refusal(chia)
    chia.config(kubernetes={"namespace": "absent"})
    assert 'in the namespace "absent"' in refusal(chia)


def changing(change):
    def meddle(line, body):
        if not line.startswith("POST") or "/pods" not in line:
            return body
        pod = json.loads(body)
        change(pod["spec"], pod["spec"]["containers"][0])
        return json.dumps(pod).encode()

    return meddle


CHANGES = {
    "cannot create user namespaces": lambda _, sandbox: sandbox["securityContext"].update(seccompProfile={"type": "RuntimeDefault"}),
    "`filesystem`": lambda spec, _: spec.update(automountServiceAccountToken=True),
    "`namespaces`": lambda spec, _: spec.update(shareProcessNamespace=True),
    "`command`": lambda _, sandbox: sandbox.update(envFrom=[{"secretRef": {"name": "x", "optional": True}}]),
    "`container_privileges`": lambda _, sandbox: sandbox["securityContext"].pop("capabilities"),
}  # fmt: skip


@pytest.mark.parametrize("cause", CHANGES)
def test_a_pod_that_the_cluster_weakens_is_refused(pods, cause):
    through(pods, changing(CHANGES[cause]))
    assert cause in refusal(pods)


def test_variables_that_the_cluster_adds_stay_outside(pods):
    added = [{"name": "PROXY_PASSWORD", "value": "secret"}]
    through(pods, changing(lambda spec, _: [container.update(env=added) for container in spec["containers"]]))
    assert pods.sh('echo "[$PROXY_PASSWORD]"').out == "[]\n"


def test_a_pod_that_is_never_scheduled(in_own_namespace):
    chia = in_own_namespace(node_selector={"pool": "absent"}, start_timeout="2s")
    said = refusal(chia)
    assert "did not start within 2s" in said and "didn't match Pod's node affinity/selector" in said
    chia.config(kubernetes={"node_selector": {"pool": "absent"}})
    for cancel in [lambda process: process.send_signal(signal.SIGINT), lambda _: chia("stop", "last")]:
        process = chia.start("exec", "--", "true")
        assert b"waiting: Unschedulable" in process.stderr.readline()
        cancel(process)
        chia.finish(process, 130)
        assert_nothing_is_left(chia)


def only_one_pod(namespace):
    namespace("create", "quota", "few", "--hard=pods=1")
    wait_for(lambda: namespace("get", "quota/few", "-o", "jsonpath={.status.used.pods}"), "the quota")


def test_a_full_quota_is_waited_for_with_its_reason(in_own_namespace):
    chia = in_own_namespace(start_timeout="20s")
    only_one_pod(namespace := chia.launcher.namespace)
    served = Served(chia, "--jobs", "2")
    holder = served.exec(command=["sleep", "600"], wait=0)["run"]
    wait_for(namespace.pods, "a pod")
    waiter = served.exec(command=["echo", "ran"], wait=0)["run"]
    reasons = lambda: [served("GET", f"/v1/runs/{run}?wait=0")["reason"] or "" for run in [holder, waiter]]  # noqa: E731
    wait_for(lambda: "exceeded quota: few" in "".join(reasons()), "the reason")
    # Its own pods are in the way, so the timeout does not run.
    time.sleep(21)
    chia("stop", holder)
    assert served("GET", f"/v1/runs/{waiter}?wait=60")["stdout"]["text"] == "ran\n"
    served.process.terminate()
    assert "waiting: exceeded quota" in chia.finish(served.process, None).err
    assert_nothing_is_left(chia)


def test_a_child_does_not_wait_for_the_place_that_its_parent_holds(in_own_namespace):
    chia = in_own_namespace(start_timeout="12s")
    only_one_pod(chia.launcher.namespace)
    root = {
        "local_id": "root",
        "goal": "Call.",
        "command": ["python3", "-c", "import openchia; openchia.call('child')"],
    }
    child = {"local_id": "child", "goal": "End.", "command": ["true"], "parent": "root"}
    chia.write("package/openchia.yaml", json.dumps({"name": "tree", "episodes": [root, child]}))
    chia("approve", "package", "--yes")
    chia("run", "package", code=None)
    assert "did not start within 12s: exceeded quota" in chia.evidence()["episodes"][1]["returned"]["ending"]["reason"]


def test_installing_sets_aside_less_memory_than_it_may_use(pods):
    asked = []
    through(pods, lambda line, body: asked.extend([body] * ("/pods " in line)) or body)
    # The last pod is the step that asks the image about its Python, which this one lacks.
    pods("exec", "--with", "any", "--image", BUSYBOX, "true", code=125)
    resources = json.loads(asked[-1])["spec"]["containers"][0]["resources"]
    assert int(resources["requests"]["memory"]) == 2 << 30 < int(resources["limits"]["memory"])


def test_the_next_command_removes_the_pod_of_a_killed_doctor(pods):
    through(pods, lambda line, body: doctor.kill() or 500 if "watch=true" in line else body)
    pods.finish(doctor := pods.start("doctor"), -9)
    assert pods.containers()
    pods("runs")
    assert not pods.containers()


def test_a_throttled_call_backs_off(pods):
    times = []

    def throttle(line, body):
        times.extend([time.monotonic()] * ("/pods " in line))
        return 429 if "/pods " in line and len(times) < 3 else body

    through(pods, throttle)
    result = pods.sh("echo ran")
    assert result.out == "ran\n" and "throttles its API: slow down" in result.err
    assert len(times) == 3 and times[2] - times[0] >= 2


def test_an_api_that_stumbles_is_tried_again(pods):
    faults = [503, 500]
    through(pods, lambda line, body: faults.pop() if line.startswith("POST") and faults else body)
    assert pods.sh("echo ran").out == "ran\n" and not faults


def test_an_evicted_pod_and_a_lost_connection_interrupt(pods):
    namespace, relay = pods.launcher.namespace, through(pods)
    process = start_sleeper(pods)
    (name,) = pods.containers()
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    kubectl("create", "--raw", f"/api/v1/namespaces/{namespace.name}/pods/{name}/eviction", "-f", "-", stdin=eviction)
    assert "its pod" in pods.finish(process, 125).err and pods.evidence()["status"] == "interrupted"
    process = start_sleeper(pods)
    relay.cut()
    pods.finish(process, 125)
    assert pods.evidence()["status"] == "interrupted" and not processes_with(pods.folder.name + "\0")
    assert_nothing_is_left(pods)


def test_the_pod_of_a_killed_host_ends_by_itself_and_only_its_home_removes_it(pods, make_chia):
    process = start_sleeper(pods)
    process.kill()
    wait_for(lambda: pods.launcher.namespace.pods()[0]["status"]["phase"] == "Failed", "the pod to end", 40)
    make_chia(pods.launcher)("runs")
    pods("runs", env={"KUBECONFIG": ""})
    assert len(pods.containers()) == 1
    pods("runs")
    assert_nothing_is_left(pods)


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_warm_pod_serves_any_files_once_and_is_never_left(pods, how):
    served = Served(pods, "--warm", "1")

    def is_warm():
        word = secrets.token_hex(4)
        state = served.exec(command=["sh", "-c", "cat word; ls /tmp/mark; touch /tmp/mark"], files={"word": word})
        assert (state["status"], state["stdout"]["text"]) == ("succeeded", word)
        return "warm_pool" in pods.evidence(state["run"])["protections"]

    assert not is_warm()
    wait_for(is_warm, "a warm pod", 60)
    wait_for(lambda: [pod["status"]["phase"] for pod in pods.launcher.namespace.pods()] == ["Running"], "a full pool")
    pods.launcher.namespace("delete", "pods", "--all")
    is_warm()
    getattr(served.process, how)()
    pods.finish(served.process, None)
    if how == "kill":
        pods("runs")
    assert_nothing_is_left(pods)


def test_a_batch_survives_deleted_pods_and_a_killed_host(pods, api):
    # `tests/stress/run pods` makes it 20 jobs and 100 tasks, which takes the whole node.
    namespace, jobs = pods.launcher.namespace, int(os.environ.get("LAB_BATCH_JOBS", "4"))
    tasks = [f"t{number}" for number in range(5 * jobs)]
    pods.config(egress=api.egress(), kubernetes={"cpu_request_percent": 1})
    script = f"curl -sf {api.url}/v1/$0 >/out/answer; sleep 3; echo $0"
    pods.package(command=["sh", "-ec", script], accepts_args=True, limits=SMALL, egress_allowlist=[api.rule()])
    write_batch(pods, [{"id": task, "package": "package", "args": [task]} for task in tasks])

    first = pods.start("batch", "batch.yaml", "--jobs", str(jobs))
    wait_for(lambda: len(api.seen) >= jobs / 2, "some tasks", 120)
    assert jobs * 0.75 <= len(names := pods.containers()) <= jobs * 1.5
    namespace("delete", "pod", "--wait=false", "--ignore-not-found", *names[::2])
    wait_for(lambda: len(api.seen) >= 2 * jobs, "more tasks", 120)
    first.kill()
    pods.finish(first, -9)

    second = pods.start("--json", "batch", "batch.yaml", "--jobs", str(jobs))
    summary = json.loads(second.communicate(timeout=600)[0])
    assert [task["status"] for task in summary["tasks"]] == ["succeeded"] * len(tasks)
    statuses = Counter(run["status"] for run in pods.json("runs", "--all"))
    assert statuses["succeeded"] == len(tasks) and statuses["interrupted"] > jobs / 2 and len(statuses) == 2
    assert pods.json("verify", "--batch", summary["batch"])["runs_verified"] == statuses.total()
    assert {seen.path for seen in api.seen} == {f"/v1/{task}" for task in tasks}
    assert_nothing_is_left(pods)


def test_the_documented_job_runs_a_batch_from_inside_the_cluster(pods):
    namespace, claim = pods.launcher.namespace, {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    write_batch(pods, [{"id": "inside", "command": ["echo", "ran"], "limits": SMALL}])
    shutil.copy(pods.executable, pods.folder)
    subprocess.run(["chown", "-R", "65534", pods.folder], check=True)
    volume = claim | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(pods.folder)}}
    claim |= {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": namespace.name}
    job = json.loads(kubectl("create", "--dry-run=client", "-o", "json", "-f", "-", stdin=documented("Job")))
    del job["metadata"]["namespace"]
    # The lab has no registry, and no proxy for the API server's service address.
    container, server = job["spec"]["template"]["spec"]["containers"][0], kubectl("get", "endpoints/kubernetes", "-o", "jsonpath={..ip} {..port}")  # fmt: skip
    variables = ["OPENCHIA_CONTAINER_IMAGE", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"]
    container["env"] += [{"name": name, "value": value} for name, value in zip(variables, [BUSYBOX, *server.split()])]
    container["image"] = lab.IMAGE
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": namespace.name}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "openchia"}, "spec": claim},
        job,
    )
    logs = lambda: namespace("logs", f"job/{job['metadata']['name']}", check=False)  # noqa: E731
    wait_for(lambda: "signed summary" in logs(), "the Job", 90)
    assert "1 succeeded" in logs() and pods("logs", "last").out == "ran\n"
    assert "this pod's cluster" in pods.evidence()["protections"]["cluster"]["value"]
