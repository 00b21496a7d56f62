"""What a real process is said to wait for, and what counts as its sign of life."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest
from support import altered
from support.harness import wait_for

PRELUDE = """
import concurrent.futures, fcntl, multiprocessing, os, queue, select, signal, socket, subprocess
import sys, threading, time
def thread(name, target, *args):
    started = threading.Thread(target=target, args=args, name=name, daemon=True)
    started.start()
    return started
def dial(timeout=None):
    return socket.create_connection(("127.0.0.1", int(os.environ["PORT"])), timeout)
def heartbeat():
    line = dial()
    while not time.sleep(0.2):
        line.sendall(b"?" + bytes(200)), line.recv(1)
"""
BESIDE_A_HEARTBEAT = "thread('heartbeat', heartbeat)\n"


@pytest.fixture
def server(tmp_path):
    """It is outside the job, on TCP and on a Unix socket, and answers only a question mark."""

    def converse(line):
        with line:
            while data := line.recv(1 << 16):
                line.sendall(b"!" * data.count(b"?"))

    def accept(listener):
        while True:
            threading.Thread(target=quietly, args=(converse, listener.accept()[0])).start()

    def quietly(function, argument):
        try:
            function(argument)
        except OSError:
            return

    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0test-{tcp.getsockname()[1]}")
        unix.listen()
        for listener in (tcp, unix):
            threading.Thread(target=quietly, args=(accept, listener), daemon=True).start()
        yield {"PORT": tcp.getsockname()[1]}
        tcp.shutdown(socket.SHUT_RDWR), unix.shutdown(socket.SHUT_RDWR)


def write(script, text):
    return script(PRELUDE + textwrap.dedent(text))


WAITS = {
    "a thread with a secret in its name": (
        "thread('put token=s3cr3t', lambda: threading.Event().wait()).join()",
        "waits for a thread\n    its thread put token=(hidden) is at",
    ),
    "a queue": (BESIDE_A_HEARTBEAT + "queue.Queue().get()", "waits on a queue"),
    "a lock": (
        BESIDE_A_HEARTBEAT
        + "def hold(lock):\n  with lock:\n    with lock: 0\nhold(threading.Lock())",
        "waits for a lock",
    ),
    "a full pipe": (
        "subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()",
        "waits for yes (pid",
    ),
    "a worker": (
        "sys.modules['torch'] = type(sys)('torch')  # Only then does a worker get a probe.\n"
        "ours, theirs = multiprocessing.Pipe()\n"
        "multiprocessing.Process(target=lambda: theirs.recv()).start()\nours.recv()",
        "waits for another process\n    its child ",
    ),
    "a server": ("dial().recv(1)", "waits for an answer from 127.0.0.1:{PORT}"),
    "a server, with a timeout": ("dial(999).makefile().read()", "waits for an answer on a socket"),
    "a pool": (
        BESIDE_A_HEARTBEAT
        + "concurrent.futures.ThreadPoolExecutor().submit(lambda: dial().recv(1)).result()",
        "waits for a task's result\n    its thread ThreadPoolExecutor-0_0 is at",
    ),
    "a file lock": (
        "file = open('cache.lock')\nfcntl.flock(file, fcntl.LOCK_EX)",
        "cache.lock, held by pid {holder}",
    ),
    "a paused reader": ("while True: print('.' * 999)", "waits for the reader of its output"),
    "two thousand threads": (
        "never = threading.Event()\n[thread('t', never.wait) for _ in range(2000)]\nnever.wait()",
        "waits for an event",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_named_and_ended_at_the_timeout(launch, script, server, tmp_path, name):
    text, says = WAITS[name]
    with open(tmp_path / "cache.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        words = "--stall-timeout", 3, "--run-dir", "run", write(script, text)
        job = launch(*words, env=server, stdout=subprocess.PIPE).ends_with(124)
    says = says.format(**server, holder=os.getpid())
    assert says in job.err and says.partition("\n")[0] in job.report["ranks"][0]["waits"][0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--stall-timeout", "auto")])
def test_by_default_a_stall_is_explained_and_given_30_minutes(launch, script, options):
    words = *options, write(script, "queue.Queue().get()")
    job = launch(*words, program=altered.program("explains sooner"))
    assert "waits on a queue" in job.prints("the job is ended in 30 min (--stall-timeout)").err


OWN = """
    import _socket, builtins, io
    def are_pythons():
        methods = (getattr(socket.socket, name) for name in dir(_socket.socket) if "recv" in name)
        in_threading = threading.Thread.start.__code__.co_filename == threading.__file__
        return not any(hasattr(each, "__code__") for each in (*methods, open)) and in_threading
    def compute_until(condition):
        while not condition():
            sum(range(10_000))
    end = time.time() + 4
    compute_until(lambda: time.time() > end or not are_pythons())
    print(are_pythons())
    while are_pythons():
        time.sleep(0.2)
    compute_until(are_pythons)
"""


@pytest.mark.slow
def test_sockets_are_watched_only_while_a_rank_stands_still(launch, script):
    assert launch("--restarts", 1, write(script, OWN)).ends_with(0).out == "True\n"


ASKS = """
def ask(family=socket.AF_INET):
    for _ in range(20):
        with socket.socket(family) as line:
            port = int(os.environ["PORT"])
            line.connect(("127.0.0.1", port) if family == socket.AF_INET else f"\\0test-{port}")
            line.sendall(b"?"), line.recv(1)
        time.sleep(0.5)
"""
WORK = {
    "short connections": "ask()",
    "a Unix socket": "ask(socket.AF_UNIX)",
    "a pool": "concurrent.futures.ThreadPoolExecutor().submit(ask).result()",
    "a thread that is joined": "thread('t', ask).join()",
    "a worker": "multiprocessing.Pool(1).apply(ask)",
}
NO_WORK = {
    "a wake-up by timeout": "items = queue.Queue()\n"
    "while True:\n  try: items.get(timeout=0.1)\n  except queue.Empty: pass",
    "a silent server": "line = dial()\nwhile True: select.select([line], [], [], 0.1)",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WORK)
def test_answers_that_keep_coming_are_work(launch, script, server, name):
    launch("--stall-timeout", 4, write(script, ASKS + WORK[name]), env=server).ends_with(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_WORK)
def test_a_heartbeat_and_a_timeout_hide_nothing(launch, script, server, name):
    text = BESIDE_A_HEARTBEAT + NO_WORK[name]
    launch("--stall-timeout", 3, write(script, text), env=server).ends_with(124)


@pytest.fixture
def slow_folder(launch, tmp_path):
    if os.geteuid() or not os.path.exists("/dev/fuse"):
        pytest.skip("needs root and FUSE")
    (folder := tmp_path / "bucket").mkdir()
    server = subprocess.Popen(
        [sys.executable, Path(__file__).parents[1] / "support/slow_files.py", folder]
    )
    try:
        wait_for(lambda: str(folder) in Path("/proc/mounts").read_text())
        yield folder
    finally:
        server.kill(), server.wait()
        subprocess.run(["umount", "--lazy", folder])


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[os.stat(f'bucket/{name}') for name in os.listdir('bucket')]", 0),
        ("thread('saver', os.fsync, os.open('bucket/model', os.O_WRONLY)).join()", 0),
        ("os.stat('bucket/dead')", 124),
    ],
    ids=["a slow walk", "a long fsync", "a dead mount"],
)
def test_a_slow_file_system_is_work_and_a_dead_one_is_not(launch, script, slow_folder, text, code):
    job = launch("--stall-timeout", 3, write(script, text)).ends_with(code)
    assert not code or "waits for a file system" in job.err


RECEIVES = """
    server = socket.create_server(("127.0.0.1", 0))
    ours, theirs = socket.create_connection(server.getsockname()), server.accept()[0]
    def send():
        for _ in range(80):
            theirs.sendall(bytes(40_000)), time.sleep(0.1)
        theirs.close()
    thread("sender", send)
    while ours.recv(1 << 16):
        pass
    time.sleep(8)
"""


@pytest.mark.cluster
def test_what_gvisor_hides_is_unknown_and_not_idle(launch, script, tmp_path):
    if os.geteuid() or not shutil.which("runsc"):
        pytest.skip("needs root and runsc")
    sandbox = ["runsc", f"--root={tmp_path}/runsc", "--ignore-cgroups", "--network=none", "do"]
    words = "--devices", 2, "--stall-timeout", 3, tmp_path / write(script, RECEIVES)
    job = launch(*words, before=sandbox).ends_with(0)
    assert "note: for " in job.err and "train.py:" in job.err


RETRIES = "while not os.path.exists('wake'):\n    print('retrying', flush=True), time.sleep(0.3)"


@pytest.mark.slow
def test_a_busy_job_that_does_not_advance_is_explained_with_its_stacks(launch, script, tmp_path):
    job = launch("--stall-timeout", 2, "--run-dir", "run", write(script, RETRIES)).prints(
        "Full stacks"
    )
    assert "rank 0 stays idle at one line" in job.err and "train.py:1" in job.err
    assert (job.report["cause"], job.is_running) == ("no-progress", True)
    (tmp_path / "wake").touch()
    assert job.ends_with(0).report["outcome"] == "succeeded"


@pytest.mark.slow
def test_one_that_computes_by_itself_is_never_remarked_on(launch, script):
    text = "end = time.time() + 7\nwhile time.time() < end: sum(range(300_000)), time.sleep(0.01)"
    assert launch("--stall-timeout", 2, write(script, text)).ends_with(0).err.count("\n") == 1
