"""Reading, searching and pruning evidence."""

import csv
import io
import json
import os
import subprocess

import pytest
from support import provider
from support.runs import prepare, rich_run


def test_one_screen_answers_the_first_questions_and_drills_down(chia, api, model):
    rich_run(chia, api, model)
    screen = chia("evidence", "last").out
    expected = [
        "succeeded",
        "verified",
        "approved by",
        "seccomp",
        f"{api.host}: 2 requests",
        "blocked.example/x",
        "writer: 2 calls, 240 tokens, $0.00078",
        "topic (",
        "answer.txt (",
    ]
    assert all(words in screen for words in expected) and len(screen.splitlines()) < 35, screen
    assert len(chia("evidence", "last", "--exchanges").out.splitlines()) == 6
    assert "| needle" in chia("evidence", "last", "--exchange", "2").out
    assert "secret=query" in chia.json("evidence", "last", "--exchange", "1")["content"]["request_head"]


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_transcript_gives_each_turn_once(chia, api, model, path, stream):
    model.answer = lambda exchange: provider.answer(
        exchange, provider.Turn() if len(model.seen) == 1 else provider.Turn(tool="look", arguments={"a": 1})
    )
    source = f"""
from http_client import *
said = [{{"role": role, "content": text}} for role, text in [("user", "one \\x1b[2J"), ("assistant", "hello"), ("user", "two")]]
for count in [1, 3]: call({path!r}, stream={stream}, **{{{"input" if path == "responses" else "messages"!r}: said[:count]}})
"""
    prepare(chia, api, model, source)
    chia("run", "package")
    turns = [
        (turn["role"], turn["text"].replace('": 1', '":1')) for turn in chia.json("evidence", "last", "--transcript")
    ]
    assert turns == [
        ("user", "one \x1b[2J"),
        ("assistant", "hello"),
        ("user", "two"),
        ("assistant", '[calls look] {"a":1}'),
    ]
    assert "\x1b" not in chia("evidence", "last", "--transcript").out


def test_diff_shows_where_two_runs_part(chia, api, model):
    runs = []
    for word in ["hello", "hello", "goodbye"]:
        model.answer = lambda exchange, word=word: provider.answer(exchange, provider.Turn(word))
        rich_run(chia, api, model)
        runs.append(chia.evidence()["run"])
    assert chia.json("evidence", "--diff", *runs[:2])["same"]
    shown = chia("evidence", "--diff", *runs[1:]).out
    assert all(
        words in shown
        for words in ["part at the answer", '+        "content": "goodbye"', "the output answer.txt differs"]
    ), shown


def test_logs_follow_a_live_run(chia):
    process = chia.start("exec", "--", "sh", "-c", "echo one; read _; echo two; echo err >&2", stdin=subprocess.PIPE)
    process.stdout.readline()
    follower = chia.start("logs", "last", "--follow")
    assert follower.stdout.readline() == b"one\n"
    chia.finish(process, stdin=b"\n")
    assert (chia.finish(follower).out, follower.err) == ("two\n", "err\n")


def test_runs_and_stats_answer_over_the_store_and_over_bundles(chia, api, model):
    rich_run(chia, api, model)
    rich = chia.evidence()
    chia.sh("exit 3", code=3), chia.sh("true")
    (chia.folder / "bundles").mkdir()
    for run in chia.json("runs"):
        chia("export", run["run"], "-o", f"bundles/{run['run']}.tar")
    chia.write("bundles/junk.tar", "junk")
    for place in [[], ["--bundles", "bundles"]]:
        for flags in [
            ["--host", "LOCALHOST"],
            ["--host", api.host],
            ["--denied"],
            ["--approver", rich["approval"]["by"]],
            ["--package", "test"],
            ["--package", rich["package"][:15]],
        ]:
            assert [run["run"] for run in chia.json("runs", *place, *flags)] == [rich["run"]]
        counts = [
            len(chia.json("runs", *place, *flags))
            for flags in [
                ["--status", "failed"],
                ["--since", "1h"],
                ["--until", "2020-01-01"],
                ["--host", "blocked.example"],
                ["--package", "' OR 1=1 --"],
                ["-n", "2"],
            ]
        ]
        assert counts == [1, 3, 0, 0, 0, 2]
        stats = [
            [row[key] for key in ["by", "runs", "failures", "denials", "usd"]] for row in chia.json("stats", *place)
        ]
        assert stats == [
            ["day", 3, 1, 1, "0.00078"],
            ["package", 2, 1, 0, "0.00"],
            ["package", 1, 0, 1, "0.00078"],
            ["model", 1, 0, 1, "0.00078"],
        ]
    assert "left out bundles/junk.tar" in chia("runs", "--bundles", "bundles").err


@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_text("not a database" * 100)])
def test_the_index_is_rebuilt(chia, damage):
    chia.sh("true")
    listed = chia.json("runs")
    damage(chia.home / "cache/index-1.sqlite")
    assert chia.json("runs") == listed != []


def test_csv_holds_no_formula(chia, model):
    provider.configure(chia, model, routes={"writer": provider.route(model, model='=HYPERLINK("x", "y")')})
    chia.package("from http_client import *\ncall()", models={"writer": {}})
    chia("run", "package")
    (row,) = csv.DictReader(io.StringIO(chia("stats", "--by", "model", "--csv").out))
    assert (row["group"], row["tokens"]) == ('\'=HYPERLINK("x", "y")', "120")


@pytest.mark.parametrize("command", ["runs", "stats"])
def test_csv_has_its_header_when_nothing_matches(chia, command):
    empty = chia(command, "--csv").out
    chia.sh("true")
    assert empty.strip().split(",") == list(chia.json(command)[0]) and chia(command, "--csv").out.startswith(empty)


def test_the_index_does_not_pass_over_a_journal_that_it_cannot_read(make_chia):
    chia = make_chia("native-user")
    chia.sh("true")
    (journal,) = chia.home.glob("runs/*/journal.jsonl")
    journal.chmod(0)
    assert "Permission denied" in chia("runs", code=1).err
    journal.chmod(0o600)
    assert len(chia.json("runs")) == 1


def test_a_body_that_is_shown_in_part_is_said_to_be(chia, api, model):
    api.answer = lambda exchange: exchange.reply(bytes(int(exchange.path.split("/")[-1])))
    prepare(chia, api, model, "from http_client import *\nfor more in 0, 1: fetch(f'{API}/v1/{(16 << 20) + more}')")
    chia("run", "package")
    assert chia("evidence", "--exchange", "1").err == ""
    assert "only the first 16MiB" in chia("evidence", "--exchange", "2").err


def age_snapshots(chia):
    for snapshot in (chia.home / "snapshots/1").iterdir():
        os.utime(snapshot, (1, 1))


def test_gc_drops_content_before_journals_and_spares_what_is_in_use(chia, api, model):
    rich_run(chia, api, model)
    old = chia.evidence()["run"]
    chia.sh("head -c 300000 /dev/urandom")
    live = chia.start(
        "exec",
        "--file",
        "topic.txt",
        "--",
        "sh",
        "-c",
        "echo up; read _; cat /package/topic.txt",
        stdin=subprocess.PIPE,
    )
    live.stdout.readline()
    age_snapshots(chia)
    size = chia.json("gc", "--dry-run")["bytes_left"]
    assert chia.json("gc", "--dry-run", "--max-size", str(size - 1000))["pruned"] == [old]
    assert chia.json("gc", "--older-than", "30d")["bytes_freed"] == 0
    chia("verify", old, "--require-content")

    assert chia.json("gc", "--max-size", "100KB")["removed"] == []
    assert "is absent (pruned" in chia("verify", old).out and "not kept here" in chia("logs", old, code=1).err
    assert len(chia.json("gc", "--remove-older-than", "1ms")["removed"]) == 2
    assert chia.finish(live, stdin=b"\n").out == "chia"
    assert chia.json("verify", "--all", "--require-content")["runs_removed_by_gc"] == 2 and len(chia.json("runs")) == 1
    # The approved package, and the one that was live.
    assert len(list((chia.home / "snapshots/1").iterdir())) == 2


def test_gc_removes_an_engines_copies(engine):
    engine.write("data", "x")
    engine.sh("echo x", "--input", "data=data")
    volumes = {lock.stem for lock in (engine.home / "cache/volumes").glob("*.lock")}
    age_snapshots(engine)
    engine("gc", "--older-than", "1ms")
    assert len(volumes) == 2 and len(volumes & set(engine.engine("volume", "ls", "-q").split())) == 1


def test_the_operator_can_keep_digests_only(chia):
    chia.config(digests_only=True)
    assert chia.sh("echo private; echo made >/out/made", "--out", "out").out == "private\n"
    assert (chia.folder / "out/made").read_text() == "made\n" and b"private\n" not in chia.stored_bytes()
    assert (
        sorted(os.listdir(chia.run_folder())) == ["journal.jsonl", "seal.json"]
        and chia.evidence()["logs"]["stdout"]["bytes"] == 8
    )


def test_the_report_loads_nothing_and_run_text_stays_text(chia, api, model, browser):
    hostile = "</script><img src=x onerror=\"document.title='run'\"><!--{{script}}"
    model.answer = lambda exchange: provider.answer(exchange, provider.Turn(hostile))
    rich_run(chia, api, model)
    chia("report", "last", "-o", "report.html")
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text)), page.on("pageerror", complaints.append)
    page.goto(f"file://{chia.folder}/report.html")
    assert "evidence verified" in page.inner_text("#badges") and "blocked.example" in page.inner_text(
        "main section:first-child"
    )
    assert hostile in page.inner_text("#turns") and page.locator("img").count() == 0 and page.title() != "run"
    assert page.locator("#timeline rect").count() >= 3 and "$0.00078" in page.inner_text("#cost-title")
    page.fill("#search", "NEEDLE")
    assert page.inner_text("#matches") == "1 of 5 exchanges"
    page.click("#exchanges summary")
    page.wait_for_selector("#exchanges pre:text-is('needle')")
    page.fill("#search", ""), page.select_option("#outcome", "denied")
    assert page.inner_text("#matches") == "1 of 5 exchanges"
    colours = {
        page.emulate_media(color_scheme=scheme) or page.evaluate("getComputedStyle(document.body).backgroundColor")
        for scheme in ["light", "dark"]
    }
    assert len(colours) == 2 and len(requests) == 1 and not complaints
    assert page.evaluate(f"fetch('{model.url}/v1/x').then(() => 'sent', () => 'blocked')") == "blocked"

    chia("report", "last", "-o", "bare.html", "--no-content")
    assert "needle" not in (chia.folder / "bare.html").read_text()
    journal = chia.run_folder() / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"exit_code":0', '"exit_code":1'))
    chia("report", "last", "-o", "report.html")
    page.reload()
    assert "DOES NOT VERIFY" in page.inner_text("#badges")


def test_the_report_is_usable_with_100000_exchanges(chia, api, model, browser):
    """The page is given a real run's exchanges many times over. The benchmark makes such a run for real."""
    rich_run(chia, api, model)
    before, opening, rest = chia("report", "last", "-o", "-").out.partition('type="application/json">')
    text, closing, after = rest.partition("</script>")
    data = json.loads(text)
    data["exchanges"] = [[number, number / 10, *data["exchanges"][number % 5][2:]] for number in range(100_000)]
    chia.write("large.html", (before + opening + json.dumps(data) + closing + after).encode())
    page = browser.new_page()
    page.goto(f"file://{chia.folder}/large.html")
    page.fill("#search", "needle")
    assert page.inner_text("#matches") == "20,000 of 100,000 exchanges" and page.locator("*").count() < 5000
    page.click("#exchanges button")
    assert page.locator("#exchanges details").count() == 400


def test_an_output_that_was_cut_off_leaves_no_file(chia):
    chia.sh("head -c 2000000 /dev/zero >/out/big", "--limit", "output=1MB", code=137)
    assert not list(chia.run_folder().glob("partial-*"))


def test_a_bundle_exported_again_keeps_its_snapshots(chia, make_chia):
    chia.package("print('hello')")
    chia("run", "package"), chia("export", "--with-content", "-o", "first.tar")
    other = make_chia()
    other(
        "export",
        chia.folder / "first.tar",
        "--key",
        other.write("key.pem", chia("key").out),
        "--with-content",
        "-o",
        "second.tar",
    )
    assert (other.folder / "second.tar").read_bytes() == (chia.folder / "first.tar").read_bytes()
