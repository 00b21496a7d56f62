"""--notify, against a command and a server on loopback."""

import base64
import json
import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import altered
from support.harness import wait_for

from safelaunch.report import webhook

RECORDS = """#!/bin/sh
printf '%s|%s|%s|%s\\n' "$SAFELAUNCH_EVENT" "$1" "$SAFELAUNCH_SUMMARY" "$SAFELAUNCH_REPORT" > line$$
cat > "$SAFELAUNCH_EVENT.txt"
cat line$$ >> told
"""
HEADERS = ("User-Agent", "Authorization")
PAUSES = """
    import os, time
    while not os.path.exists("go"):
        time.sleep(0.2)
    while not os.path.exists("stop"):
        os.write(1, b".")
        time.sleep(0.1)
"""


@pytest.fixture
def told(script, tmp_path):
    script(RECORDS, "tell")
    (path := tmp_path / "told").touch()
    return lambda: [line.split("|") for line in path.read_text().splitlines()]


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            posts.append({**body, **{name: self.headers[name] for name in HEADERS}})
            code = self.path.rpartition("/")[2]
            if code.isdecimal() and len(posts) == 1:
                self.send_response(int(code))
                self.send_header("Retry-After", "1")
                self.send_header("Location", "//localhost/" if "away" in self.path else "moved")
            else:
                self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    posts = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as serving:
        threading.Thread(target=serving.serve_forever, args=(0.05,)).start()
        yield f"http://127.0.0.1:{serving.server_port}/s3cret", posts
        serving.shutdown()


def test_a_command_hears_of_each_event_once(launch, script, told, tmp_path):
    script("import os\nexit(3 + int(os.environ['SAFELAUNCH_RESTART_COUNT']))")
    launch("--devices", 2, "--restarts", 1, "--notify", "./tell '$HOME; x'", "train.py").ends_with(
        4
    )
    first, last = sorted(told(), reverse=True)
    assert (first[:2], last[:2]) == (["restarted", "$HOME; x"], ["ended", "$HOME; x"])
    assert "exited with code 4" in last[2] and first[3].endswith("attempt-0/report.txt")
    assert last[2] in (tmp_path / "ended.txt").read_text()


def test_a_job_that_is_left_hanging_tells_and_so_does_its_recovery(launch, script, told, tmp_path):
    """It speaks after 1 s and after 5 s. Were those close, one late sample would skip the first."""
    words = ["--on-stall", "warn", "--stall-timeout", 5, "--notify", "./tell", script(PAUSES)]
    job = launch(*words, program=altered.program("explains sooner")).prints("(--on-stall warn)", 2)
    assert launch("status", "--check", job.pid).wait() == 1
    (tmp_path / "go").touch()
    wait_for(lambda: len(told()) == 2)
    assert launch("status", "--check", job.pid).wait() == 0
    (tmp_path / "stop").touch()
    job.ends_with(0)
    assert [line[0] for line in told()] == ["stalled", "recovered"]
    assert not (tmp_path / "safelaunch-runs").exists()


@pytest.mark.parametrize(("number", "events"), [(signal.SIGINT, []), (signal.SIGTERM, ["ended"])])
def test_only_ctrl_c_goes_untold(launch, script, told, number, events):
    job = launch("--notify", "./tell", script("print('up', flush=True)\nwhile True: pass"))
    job.prints("up").send(number)
    job.ends_with(128 + number)
    assert [line[0] for line in told()] == events


def test_a_refusal_is_told(launch, told):
    launch("--notify", "./tell", "absent.py").ends_with(127)
    assert [line[0] for line in told()] == ["ended"] and "was not found" in told()[0][2]


def test_a_url_gets_json_and_stays_secret(launch, script, server, tmp_path):
    url, posts = server
    script("raise ValueError('<!channel> @all ``` & \\x1b[2J')")
    words = ["--devices", 2, "--run-dir", "run", "--notify", url, f"--notify={url}/broken"]
    job = launch(*words, "train.py", "--api-key", "s3cret", f"--notify={url}").ends_with(1)
    assert len(posts) == 2 and posts[0] == posts[1]
    assert (posts[0]["event"], posts[0]["cause"]) == ("ended", "rank-crashed")
    assert posts[0]["report"] == f"{tmp_path}/run/report.txt" and posts[0]["run"]
    text = posts[0]["text"]
    assert "&lt;!channel&gt;" in text and "@all" not in text and text.count("```") == 2
    assert "could not send to the --notify URL: 500" in job.err
    shown = launch("--dry-run", *words, "train.py").ends_with(0).out
    refused = launch("--notify", url.replace("http", "ftp"), "train.py").ends_with(125).err
    files = "".join(path.read_text() for path in tmp_path.glob("run/*"))
    assert "s3cret" not in job.err + shown + refused + files + text


@pytest.mark.parametrize("code", [301, 308, 429])
def test_a_message_is_sent_again_where_and_when_the_server_says(launch, server, code):
    url, posts = server
    job = launch("--notify", f"{url.replace('//', '//me:a%40b@')}/{code}", "-c", "exit(3)")
    assert (
        "could not send to" not in job.ends_with(3).err and len(posts) == 2 and posts[0] == posts[1]
    )
    assert posts[0]["Authorization"] == "Basic " + base64.b64encode(b"me:a@b").decode()


def test_a_redirect_to_another_host_is_refused_aloud(launch, server):
    job = launch("--notify", f"{server[0]}/away/302", "-c", "exit(3)").ends_with(3)
    assert "URL: it redirects to another host" in job.err


def test_discord_gets_what_it_needs_and_no_service_gets_too_much(server):
    url, posts = server
    webhook.post(url, "ended", "train.py:1 in <module>\n" * 500, {})
    (post,) = posts
    assert post["User-Agent"].startswith("safelaunch/") and "in <module>" in post["text"]
    assert len(post["content"]) <= 2000 < len(post["text"]) <= 4000
    assert post["content"].endswith("```") and post["text"].endswith("```")


def test_teams_gets_a_card(server, monkeypatch):
    url, posts = server
    webhook.post(url, "ended", "rank 1 raised", {})
    monkeypatch.setattr(webhook, "_TEAMS_HOSTS", "")  # Now every host counts as one of Teams'.
    webhook.post(url, "ended", "rank 1 raised", {})
    assert "attachments" not in posts[0]
    assert "rank 1 raised" in str(posts[1]["attachments"][0]["content"]["body"])


@pytest.mark.parametrize("victim", ["supervisor", "pid"])
def test_a_kill_leaves_a_report_and_is_told(launch, script, told, tmp_path, victim):
    words = ["--on-stall", "warn", "--stall-timeout", 1, "--notify", "./tell", script(PAUSES)]
    job = launch(*words).prints("(--on-stall warn)")
    wait_for(told)
    os.kill(getattr(job, victim), signal.SIGKILL)
    wait_for(lambda: len(told()) == 2, job)
    event, _, summary, path = told()[1]
    report = json.loads(Path(path).with_suffix(".json").read_text())
    assert (event, report["outcome"], report["exit_code"]) == ("ended", "failed", 137)
    assert "was killed by SIGKILL" in summary
    assert "train.py:3" in (Path(path).parent / "warning/report.txt").read_text()


@pytest.mark.slow
def test_recipients_that_hang_fail_or_flood_change_nothing(launch, script):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        bad = ["sleep 9999", "sh -c 'setsid sleep 9999 &'", "yes", "false", "no-such-program", url]
        job = launch(*(f"--notify={each}" for each in bad), script("exit(3)")).ends_with(3)
    assert "could not send to the --notify command false: it exited with code 1" in job.err
    assert "so it was dropped" in job.err and len(job.err) < 1000 and job.out == ""


def test_a_users_own_defaults_give_way_to_the_projects(launch, script, told):
    script(
        'notify = ["./tell mine", "./tell too"]\nrestarts = 0', "config/safelaunch/safelaunch.toml"
    )
    launch(script("exit(3)")).ends_with(3)
    script('[tool.safelaunch]\nnotify = "./tell ours"', "pyproject.toml")
    launch("train.py").ends_with(3)
    launch("--notify", "off", "train.py").ends_with(3)
    assert sorted(line[1] for line in told()) == ["mine", "ours", "too"]


def test_a_settings_file_in_a_parent_folder_gets_a_note(launch, script, tmp_path):
    script("devices = 2", "safelaunch.toml")
    script("", "inner/train.py")
    job = launch("train.py", cwd=tmp_path / "inner").ends_with(0)
    assert f"{tmp_path}/safelaunch.toml is not read" in job.err and "1 process" in job.err
