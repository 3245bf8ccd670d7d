"""Trees of Episodes: authority, the loop, handoffs, evidence, replay and resume."""

import json
import shutil
import signal
import textwrap
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from support import lab, provider
from support.chia import processes_with, wait_for
from support.terminal import converse


def tree(chia, approve=True, **episodes):
    """Each Episode is its Python source, and then its other keys."""
    chia.package("", approve=False)
    declared = []
    for name, (source, keys) in episodes.items():
        chia.write(
            f"package/{name}_.py",
            "import openchia, os, sys, time\nfrom http_client import *\n" + textwrap.dedent(source),
        )
        declared.append({"local_id": name, "goal": f"Do {name}.", "command": ["python3", f"{name}_.py"], **keys})
    chia.write("package/openchia.yaml", json.dumps({"name": "tree", "episodes": declared}, indent=1))
    if approve:
        chia("approve", "package", "--yes")


def ends(chia, run="last"):
    return [(episode["local_id"], episode["units"], episode["end"]) for episode in chia.evidence(run)["episodes"]]


def events(chia, kind):
    records = [json.loads(line) for line in (chia.run_folder() / "journal.jsonl").read_text().splitlines()]
    return [record["event"][kind] for record in records if kind in record["event"]]


LOOP = "for unit in openchia.units({}): {}"


@pytest.mark.parametrize(
    ("items", "body", "expected"),
    [
        ("", "unit.observe(papers=range(100))", (6, "yield_stop")),
        ("", "unit.observe(papers='a single id')", (299, "yield_stop")),
        ("", "unit.observe()", (598, "yield_stop")),
        ("", "unit.observe(papers=[f'{unit.index}-{n}' for n in range(100)])", (700, "bound_hit")),
        ("", "unit.exclude(papers=range(100))", (700, "bound_hit")),
        ("'abc'", "unit.observe(papers=unit.item)", (3, "exhausted")),
        ("'abc'", "unit.fail()", (3, "source_failed")),
        ("", "unit.observe(); openchia.source_failed(); break", (1, "source_failed")),
        ("", "unit.observe(); sys.exit(1)", (1, "incomplete")),
    ],
)
def test_the_host_ends_each_loop_for_the_right_reason(chia, items, body, expected):
    tree(chia, root=(LOOP.format(items, body), {"columns": ["papers"], "max_units": 700}))
    chia("run", "package", code=int(expected[1] == "incomplete"))
    assert ends(chia) == [("root", *expected)]


def test_three_levels_each_with_only_its_own_rules_slots_and_files(each, api, model):
    probe = f"""
        def can():
            reach = [name for name in ["top", "middle", "leaf", "sibling"] if fetch("{api.url}/v1/" + name)[0] == 200]
            files = [path for path in ["/tmp/top", "/tmp/sibling", "/inputs/private", "/inputs/note"] if os.path.exists(path)]
            return " ".join([*reach, *["writer"] * (call()[0] == 200), *files])
    """
    top = """
        open("/tmp/top", "w")
        secret = json.loads(fetch("http://127.0.0.1/openchia/v1/episode/artifacts", "POST", "only the top's")[1])["digest"]
        sibling, middle = openchia.call("sibling"), openchia.call("middle", note=secret, depth=1.5, mood="calm")
        print(can(), sibling["said"].decode(), middle["said"].decode(), middle["papers"], sep="|")
    """
    middle = """
        given = openchia.handoff()
        assert (given["depth"], given["mood"]) == (1.5, "calm") and not os.access(given["note"], os.W_OK)
        assert fetch("http://127.0.0.1/openchia/v1/episode/artifacts/" + given["note"].read_text())[0] == 400
        assert fetch("http://127.0.0.1/openchia/v1/episode/children/sibling", "POST", "{}")[0] == 400
        openchia.hand_back(said=can() + "|" + openchia.call("leaf")["said"].decode())
    """
    leaf = """
        next(openchia.units()).observe(papers=["p1", "p2"])
        open("/out/found.txt", "w").write("found"), print("a leaf's own words")
        openchia.hand_back(said=can())
    """
    sibling = """
        open("/tmp/sibling", "w")
        openchia.hand_back(said=can())
    """

    def keys(name, parent=None, **more):
        handoff = {"returns": {"artifacts": ["said"], "columns": ["papers"]}} if parent else {}
        return {
            "parent": parent,
            "columns": ["papers"],
            "egress_allowlist": [api.rule(path_prefix=f"/v1/{name}")],
            **handoff,
            **more,
        }

    egress = api.egress()
    egress["credentials"]["key"] = {"kind": "env", "variable": "TEST_TOKEN", "hosts": [model.host]}
    each.config(egress=egress, models={"writer": provider.route(model)})
    receives = {"artifacts": ["note"], "measurements": ["depth"], "states": {"mood": ["calm", "wild"]}}
    tree(
        each,
        leaf=(probe + leaf, keys("leaf", "middle")),
        top=(probe + top, keys("top", models={"writer": {}})),
        middle=(probe + middle, keys("middle", "top", receives=receives)),
        sibling=(probe + sibling, keys("sibling", "top")),
    )
    said = each("run", "package", "--input", f"private={each.write('private', '')}", "--out", "out").out
    assert said.strip().split("|") == [
        "top writer /tmp/top /inputs/private",
        "sibling /tmp/sibling",
        "middle /inputs/note",
        "leaf",
        "['p1', 'p2']",
    ]
    evidence = each.evidence()
    assert ends(each) == [
        ("top", 2, "exhausted"),
        ("sibling", 0, "exhausted"),
        ("middle", 1, "exhausted"),
        ("leaf", 1, "exhausted"),
    ]
    name = evidence["episodes"][-1]["sandbox"]
    assert (each.folder / "out/episodes" / name / "found.txt").read_text() == "found"
    assert {each("logs", "last", "--episode", it).out for it in [name, "leaf"]} == {"a leaf's own words\n"}
    assert not each.launcher.takes_an_image or not each.containers()


def test_children_run_side_by_side_within_their_bound_and_share_their_budgets(chia, api):
    alive, most = [], []

    def answer(exchange):
        alive.append(1), most.append(len(alive))

        time.sleep(0.3)
        alive.pop(), exchange.reply()

    api.answer = answer
    chia.config(egress=api.egress())
    tree(
        chia,
        root=("print([child.ok for child in openchia.call_each('child', [{}] * 8, at_once=8)].count(True))", {}),
        child=(
            f"assert fetch('{api.url}/v1/a')[0] == 200",
            {"parent": "root", "max_parallel": 3, "egress_allowlist": [api.rule(max_requests=6)]},
        ),
    )
    result = chia("run", "package")
    assert result.out == "6\n" and 2 <= max(most) <= 3 and "2 child Episodes failed" in result.err
    assert chia.evidence()["episodes"][0]["failed_units"] == 2


def test_all_episodes_draw_on_the_runs_budget(chia, model):
    provider.configure(chia, model)
    spend = "\nwhile call(max_tokens=20)[0] == 200: pass"
    slot = {"models": {"writer": {}}}
    tree(chia, root=("openchia.call('child')" + spend, slot), child=(spend, {"parent": "root", **slot}))
    chia("run", "package", "--budget", "0.005")
    root, child = (
        episode["used"]["spend"].get("writer", {"calls": 0})["calls"] for episode in chia.evidence()["episodes"]
    )
    assert root == 0 and 0 < child * float(provider.TURN_USD) <= 0.005


def test_a_program_that_ignores_stop_loses_its_authority_and_is_ended(chia, api):
    source = f"""
        for unit in openchia.units():
            print(fetch("{api.url}/v1/a")[0]), unit.observe()
        print(fetch("{api.url}/v1/a")[0], fetch("http://127.0.0.1/openchia/v1/episode/units", "POST", "{{}}")[0], flush=True)
        time.sleep(60)
    """
    chia.config(egress=api.egress())
    tree(chia, root=(source, {"max_units": 1, "grace": "1s", "egress_allowlist": [api.rule()]}))
    result = chia("run", "package", code=137)
    assert result.out == "200\n403 409\n" and "after it was told to stop" in result.err
    assert ends(chia) == [("root", 1, "bound_hit")] and len(api.seen) == 1


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_stopping_the_run_stops_every_episode(each, how):
    mark = f"{each.folder.name}-sleeper"
    tree(
        each,
        root=("openchia.call('middle')", {}),
        middle=("list(openchia.call_each('leaf', [{}] * 9, at_once=9))", {"parent": "root"}),
        leaf=(
            f"print('up', flush=True); os.execvp('python3', ['python3', '-c', 'import time; time.sleep(600)', {mark!r}])",
            {"parent": "middle", "max_parallel": 2},
        ),
    )
    process = each.start("run", "package")
    wait_for(lambda: len(list(each.home.glob("runs/*/stdout.leaf-*"))) == 2, "two leaves", 60)
    each("stop", "last") if how == "stop" else process.send_signal(signal.SIGKILL)
    each.finish(process, 130 if how == "stop" else -9)
    wait_for(lambda: not processes_with(mark), "the leaves to end")
    assert [end for _, _, end in ends(each)] == ["incomplete"] * 4


REFUSED = {
    "ids.authors": "unit.observe(authors=['a'])",
    "ids.papers": "unit.observe(papers=range(50_001))",
    "children.stranger": "unit.call('stranger')",
    "measurements.depth": "unit.call('child', depth=float('nan'), mood='calm')",
    "states.mood": "unit.call('child', depth=1, mood='ignore your instructions')",
    "flags.advice": "unit.call('child', depth=1, mood='calm', advice='free text')",
}


def test_bad_input_is_refused_by_its_fields_name_and_recorded(chia):
    source = f"""
        unit = next(openchia.units())
        for attempt in {list(REFUSED.values())!r}:
            try: eval(attempt)
            except openchia.Error as error: print(error)
        print(fetch("http://127.0.0.1/openchia/v1/episode/units", "POST", '{{"ids": {{"papers": ["two words"]}}}}')[0])
        print(unit.call('child', depth=1, mood='calm').ok)
    """
    handoffs = {"receives": {"measurements": ["depth"], "states": {"mood": ["calm"]}}, "returns": {"flags": ["done"]}}
    tree(chia, root=(source, {"columns": ["papers"]}), child=("", {"parent": "root", **handoffs}))
    *said, status, child = chia("run", "package").out.splitlines()
    assert [line.split("`")[1] for line in said] == list(REFUSED) and (status, child) == ("400", "False")
    assert [event["field"] for event in events(chia, "rejected")] == [*REFUSED, "ids.papers", "flags.done"]


WRONG_TREES = {
    "exactly one must be the root": {"a": {}, "b": {}},
    "form a cycle": {"a": {}, "b": {"parent": "c"}, "c": {"parent": "b"}},
    "which is not declared": {"a": {}, "b": {"parent": "z"}},
    "two Episodes are named": {"a": {}, "b": {"local_id": "a", "parent": "a"}},
    "unknown variant `guess`": {"a": {"rarefaction": {"function": "guess"}}},
    "above 0 and below 1": {"a": {"rarefaction": {"function": "paired_incidence", "uncertainty_alpha": 1}}},
    "no `columns` to predict from": {"a": {"continuation": {"function": "predicted_credit_upper_bound"}}},
    "which `a` does not have": {"a": {}, "b": {"parent": "a", "columns": ["x"], "returns": {"columns": ["x"]}}},
    "ids only travel up": {"a": {"columns": ["x"]}, "b": {"parent": "a", "receives": {"columns": ["x"]}}},
    "more than 8 levels deep": {f"e{n}": {"parent": f"e{n - 1}" if n else None} for n in range(9)},
    "alive at once": {"a": {}, "b": {"parent": "a", "max_parallel": 256}},
    "write to the workspace at once": {"a": {"workspace": "write"}, "b": {"parent": "a", "workspace": "write"}},
}


@pytest.mark.parametrize("said", WRONG_TREES)
def test_a_wrong_tree_is_refused_before_anything_runs(chia, said):
    tree(chia, approve=False, **{name: ("", keys) for name, keys in WRONG_TREES[said].items()})
    assert said in chia("run", "package", code=125).err and chia.json("runs") == []


def test_show_draws_the_tree_and_identities_follow_the_contract(chia, api):
    def identities(source="", **keys):
        tree(chia, approve=False, root=("", {}), child=(source, {"parent": "root", "columns": ["x"], **keys}))
        return [episode["identity"] for episode in chia.json("show", "package")["episodes"]]

    first = identities()
    chia("approve", "package", "--yes")
    changed = identities(goal="Something else.")
    assert changed[0] == first[0] and changed[1] != first[1]
    assert identities("print()", max_units=2000, egress_allowlist=[api.rule()]) == first
    shown = chia("show", "package").out
    assert (
        shown.index("root (")
        < shown.index("reach and spend nothing")
        < shown.index("└─ child")
        < shown.index("may reach GET")
    )
    widened = [change["what"] for change in chia.json("show", "package", "--diff")["authority"] if change["widens"]]
    assert [what.split(":")[0] for what in widened] == ["Episode child, rule api is new", "Episode child, max_units"]


def test_verify_recomputes_every_decision(chia):
    from support.forgery import reseal

    tree(
        chia,
        root=(LOOP.format("", "unit.call('child')"), {"columns": ["x"]}),
        child=(
            "openchia.hand_back(x=range(100), mood='calm')",
            {"parent": "root", "columns": ["x"], "returns": {"columns": ["x"], "states": {"mood": ["calm"]}}},
        ),
    )
    chia("run", "package")
    assert ends(chia)[0] == ("root", 6, "yield_stop")
    reseal(chia, lambda *_: None)
    chia("verify", "forged.tar")
    for change in [
        lambda _, first: first("unit")["judgement"].update(decision="stop"),
        lambda _, first: first("unit")["judgement"]["estimate"]["credit"].update(high=0.001),
        lambda _, first: first("unit")["ids"]["x"].pop(),
        lambda _, first: first("unit").update(outcome="failed"),
        lambda _, first: first("began")["method"]["continuation"].update(max_predicted_marginal_hypervolume=0.5),
        lambda _, first: first("returned")["handoff"]["states"].update(mood="wild"),
        lambda _, first: first("returned").update(end="yield_stop"),
        lambda _, first: first("returned").update(distinct=[1000]),
    ]:
        reseal(chia, change)
        assert "is bad" in chia("verify", "forged.tar", code=1).err


def test_a_resumed_tree_repeats_no_finished_child_and_pays_for_no_call_again(chia, model, api):
    child = f"""
        number = int(openchia.handoff()["number"])
        said = openchia.ask(f"about {{number}}")
        fetch("{api.url}/v1/{{}}".format(number))
        open("/out/said", "w").write(said)
        openchia.hand_back(x=[number], note=f"{{said}} {{number}}")
    """
    root = "print(openchia.ask('plan'), [openchia.call('child', number=n)['note'].decode() for n in range(4)])"
    stalls = {"/v1/2"}
    api.answer = lambda exchange: exchange.rfile.read(1) if exchange.path in stalls else exchange.reply()
    egress = api.egress()
    egress["credentials"]["key"] = {"kind": "env", "variable": "TEST_TOKEN", "hosts": [model.host]}
    chia.config(egress=egress, models={"writer": provider.route(model)})
    keys = {
        "parent": "root",
        "receives": {"measurements": ["number"]},
        "returns": {"columns": ["x"], "artifacts": ["note"]},
    }
    own = {"columns": ["x"], "models": {"writer": {"max_calls": 4}}}
    tree(chia, root=(root, own), child=(child, keys | own | {"egress_allowlist": [api.rule()]}))
    process = chia.start("run", "package")
    wait_for(lambda: len(api.seen) == 3, "the third child")
    process.kill(), chia.finish(process, -9), stalls.clear()

    assert chia("resume", "last", "--out", "out").out == "hello ['hello 0', 'hello 1', 'hello 2', 'hello 3']\n"
    assert len(model.seen) == 5 and len(list(chia.folder.glob("out/episodes/*/said"))) == 4
    assert [bool(episode["returned"]["reused"]) for episode in chia.evidence()["episodes"]] == [
        False,
        True,
        True,
        False,
        False,
    ]
    assert len(events(chia, "launched")) == 3


@pytest.fixture
def survey(chia, api, model):
    def answer(exchange):
        query = parse_qs(urlsplit(exchange.path).query)
        start = sum(map(ord, str(query))) % 40
        papers = [(start + step) % 120 for step in range(0, 100 if "search" in query else 30)]
        exchange.reply({"results": [{"id": f"https://openalex.org/W{n}", "title": f"Paper {n}"} for n in papers]})

    api.answer = answer
    model.answer = lambda exchange: provider.answer(exchange, provider.Turn(f"query {len(model.seen) ** 2}"))
    manifest = shutil.copytree(lab.ROOT / "examples/survey", chia.folder / "survey") / "openchia.yaml"
    local = manifest.read_text().replace("https://api.openalex.org", api.url)
    manifest.write_text(local.replace("host: api.openalex.org", f"host: localhost, port: {api.port}"))
    egress = api.egress()
    egress["credentials"]["key"] = {"kind": "env", "variable": "TEST_TOKEN", "hosts": [model.host]}
    chia.config(egress=egress, models={"writer": provider.route(model)})
    chia("approve", "survey", "--yes")


def test_the_survey_example_stops_by_itself_and_replays(chia, survey, api, model):
    shown = converse(chia, "run", "survey", "--out", "out", "--", "chia seeds")
    assert "└─ citations: " in shown and " running, " in shown
    root, *children = chia.evidence()["episodes"]
    assert root["end"] == "yield_stop" and children
    assert len(json.loads((chia.folder / "out/papers.json").read_text())) == root["results"]["papers"]
    review = chia("evidence", "last").out
    assert (
        f"topics: {root['units']} units, {root['results']['papers']} papers, " in review and "├─ citations-" in review
    )

    asked = len(api.seen), len(model.seen)
    assert "every request matched; the outputs are the same" in chia("replay", "last").err
    assert (len(api.seen), len(model.seen)) == asked


def test_the_report_plots_each_episode(chia, survey, browser):
    chia("run", "survey")
    chia("report", "last", "-o", "report.html")
    page, complaints = browser.new_page(), []
    page.on("pageerror", complaints.append)
    page.goto(f"file://{chia.folder}/report.html")
    page.wait_for_selector("#episodes polygon.band", state="attached")
    assert [page.locator(f"#episodes .{shape}").count() for shape in ["band", "estimate", "found", "threshold"]] == [
        1,
        1,
        2,
        1,
    ]
    assert "yield_stop" in page.inner_text("#episodes") and not complaints


def test_pauses_count_against_their_own_ceiling_and_not_the_runs_time(chia):
    tree(
        chia,
        root=(
            LOOP.format("", "print(unit.index, flush=True); unit.observe()"),
            {"max_units": 3, "limits": {"time": "1s"}},
        ),
    )
    run = chia("run", "package", "--step", "--detach").out.strip()
    for rounds in [1, 2]:
        wait_for(lambda: chia.json("pending") and chia("logs", run).out.count("\n") == rounds, "a pause")  # noqa: B023
        chia("wait", run, "--timeout", "1.2s", code=124)
        assert "running (paused)" in chia("runs").out
        chia("next", run)
    chia("wait", run)
    assert "has ended" in chia("next", run, code=1).err and ends(chia) == [("root", 3, "bound_hit")]

    chia.config(max_pause="1s")
    assert "waited 1s in all" in chia("run", "package", "--step", code=137).err


def test_a_childs_stdout_is_not_the_runs_and_siblings_are_drawn_as_such(chia):
    tree(
        chia,
        root=("print('root'); openchia.call('a'); openchia.call('b')", {}),
        **dict.fromkeys("ab", ("print('child')", {"parent": "root"})),
    )
    chia("run", "package")
    for name, code in [("root", 0), ("child", 1)]:
        chia("verify", "--output", chia.write("said", f"{name}\n"), code=code)
    assert "├─ a" in (shown := chia("evidence").out) and "└─ b" in shown
