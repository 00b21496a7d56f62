"""Each harm that a careless probe does to a healthy job, provoked by polling without pause."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
import uuid

import pytest
from support.harness import clean_environment, wait_for

from safelaunch.probe import BOOT_FOLDER


class Pester:
    """A supervisor that asks its next question as soon as it has an answer."""

    def __init__(self, questions, once_there_is):
        self.name, self.questions, self.heard = uuid.uuid4().hex, questions, []
        self.may_ask = once_there_is.exists
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind("\0" + self.name)
        self.listener.listen(512)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        try:
            while True:
                line = self.listener.accept()[0]
                threading.Thread(target=self.ask, args=(line,), daemon=True).start()
        except OSError:
            return

    def ask(self, line):
        with line, line.makefile("rb") as replies:
            try:
                wait_for(self.may_ask)
                # A process that has already exited has still said hello.
                with contextlib.suppress(BrokenPipeError):
                    line.sendall(self.questions)
                for text in replies:
                    self.heard.append(message := json.loads(text))
                    if "thread" in message:
                        asked = {"recorder": b"r"}.get(message["kind"], b"s")
                        line.sendall(asked)
            except OSError:
                return

    def answers(self):
        return [message for message in self.heard if message["kind"] == "answer"]


@pytest.fixture
def pestered(tmp_path):
    def run(text, *flags, questions=b"s", path=(), once_there_is="train.py"):
        (tmp_path / "train.py").write_text(textwrap.dedent(text))
        pester = Pester(questions, tmp_path / once_there_is)
        env = clean_environment(tmp_path)
        env.update(
            PYTHONPATH=os.pathsep.join([BOOT_FOLDER, *path]),
            SAFELAUNCH_PROBE=f"socket={pester.name}",
        )
        as_a_rank = ["sh", "-c", 'SAFELAUNCH_PROBE_PID=$$ exec "$@"', "sh"]
        argv = [*as_a_rank, sys.executable, *flags, "train.py"]
        try:
            done = subprocess.run(
                argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
            )
        finally:
            pester.listener.shutdown(socket.SHUT_RDWR)
            pester.listener.close()
        assert (done.returncode, done.stderr) == (0, "")
        assert pester.answers()
        pester.out = done.stdout
        return pester

    return run


def test_it_gives_the_main_stack_and_none_of_its_own_frames(pestered):
    pester = pestered("import time\ndef nap():\n    time.sleep(1)\nnap()")
    stacks = [
        [(os.path.basename(f), n, name) for f, n, name in a["stack"]] for a in pester.answers()
    ]
    assert [("train.py", 3, "nap"), ("train.py", 4, "<module>")] in stacks


def test_it_answers_while_a_traced_main_thread_joins_another(pestered):
    pester = pestered("""
        import sys, threading, time
        def trace(*_):
            return trace
        sleeper = threading.Thread(target=time.sleep, args=(1,))
        sleeper.start()
        print(sleeper.native_id)
        sys.settrace(trace)
        sleeper.join()
    """)
    assert [int(pester.out)] in [answer.get("awaited_threads") for answer in pester.answers()]


def test_collections_while_threads_come_and_go(pestered):
    pester = pestered("""
        import gc, sys, threading, time
        gc.set_threshold(1)
        sys.setswitchinterval(1e-5)
        class Cycle:
            def __init__(self):
                self.me, self.local = self, threading.local()
            def __del__(self):
                time.sleep(0)
        def churn():
            try:
                raise ValueError([Cycle() for _ in range(5)])
            except ValueError:
                time.sleep(0)
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            threads = [threading.Thread(target=churn) for _ in range(8)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
        print("survived")
    """)
    assert pester.out == "survived\n"


def test_the_scripts_own_gc_setting_stands(pestered):
    pester = pestered("""
        import gc, sys, time
        sys.setswitchinterval(1e-5)
        deadline, wrong = time.monotonic() + 2, 0
        while time.monotonic() < deadline:
            for switch, wanted in ((gc.disable, False), (gc.enable, True)):
                switch()
                time.sleep(0)
                wrong += gc.isenabled() != wanted
        print(wrong)
    """)
    assert pester.out == "0\n"


def test_it_imports_nothing_after_boot_and_none_of_the_users_modules(pestered, script, tmp_path):
    for name in ("json", "socket", "threading", "re", "typing", "functools"):
        script("raise SystemExit('the user has a module of this name')", f"{name}.py")
    pester = pestered(
        "import sys, time\nbefore = set(sys.modules)\ntime.sleep(0.5)\n"
        "print(set(sys.modules) - before)",
        questions=b"drfe",
    )
    assert pester.out == "set()\n"


@pytest.mark.torch  # which brings numpy
def test_sockets_take_and_give_what_they_would_without_it(pestered):
    pester = pestered("""
        import numpy, socket, time
        while 'recv' not in vars(socket.socket):
            time.sleep(0.01)
        ours, theirs = socket.socketpair()
        ours.sendall(numpy.array(["2026-01-01"], dtype="datetime64[s]"))
        print(len(theirs.recv(8)), ours.send(b"abc"), theirs.recv_into(buffer=bytearray(9)))
        time.sleep(0.3)
    """)
    assert pester.out == "8 3 3\n"
    assert pester.answers()[-1]["socket_bytes"][0][1] == 15


def test_a_look_at_other_threads_keeps_nothing_alive_and_runs_none_of_the_users_code(pestered):
    pester = pestered("""
        import threading, time, weakref
        class Touchy:
            __dict__ = __class__ = __len__ = property(lambda self: print("touched"))
            def __getattribute__(self, name):
                print("touched")
        def work():
            big, kept = Touchy(), []
            gone = weakref.finalize(big, kept.append, "freed")
            time.sleep(0.5)
            del big
            deadline = time.monotonic() + 30
            while not kept and time.monotonic() < deadline:
                time.sleep(0.01)
            print(kept)
        def configure(rate):
            arguments = locals()
            later = time.sleep(0.5)
            print(list(arguments))
        for thread in threading.Thread(target=work), threading.Thread(target=configure, args=[1]):
            thread.start(), thread.join()
    """)
    assert pester.out == "['freed']\n['rate']\n"
    assert any(answer.get("awaited_threads") for answer in pester.answers())


@pytest.mark.torch
@pytest.mark.full
def test_its_hooks_in_torch_are_not_noticed_by_compile_or_by_a_subclass(pestered):
    pester = pestered("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        @torch.compile(backend="eager")
        def step(x):
            work = dist.all_reduce(x, async_op=True)
            work.wait()
            return x + work.is_completed()
        class Done(dist.Work):
            def wait(self, timeout=None):
                return "mine"
        print(step(torch.ones(1)).item(), Done().wait())
        dist.destroy_process_group()
    """)
    assert pester.out == "2.0 mine\n"


def test_it_is_out_of_torch_before_python_shuts_down(pestered):
    pester = pestered("""
        import os, sys, threading, time, types
        inside = threading.Event()
        class Group:
            __module__ = "torch.distributed"
            def _get_sequence_number_for_group(self):
                if threading.get_ident() != threading.main_thread().ident:
                    os.write(1, b"in "), inside.set(), time.sleep(0.2), os.write(1, b"out ")
                return 1
        time.sleep(0.3)
        world = types.SimpleNamespace(pg_map=[Group()])
        sys.modules["torch.distributed.distributed_c10d"] = types.SimpleNamespace(_world=world)
        inside.wait()
    """)
    assert pester.out.endswith("in out ")


def test_forked_children_do_not_deadlock(pestered):
    pester = pestered("""
        import os
        for _ in range(200):
            if not (pid := os.fork()):
                import colorsys
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
        print("forked")
    """, "-W", "default")  # fmt: skip
    assert pester.out == "forked\n"


def test_its_thread_takes_no_signal_that_the_script_waits_for(pestered):
    pester = pestered("""
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        for _ in range(100):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.002)
            signal.sigwait({signal.SIGTERM})
        print("got all")
    """)
    assert pester.out == "got all\n"


def test_a_script_that_closes_every_descriptor_keeps_its_own_bytes(pestered):
    """Between two questions: nothing can make the probe's check and its read one step."""
    text = """
        import glob, os, socket, time
        calls = glob.glob("/proc/self/task/*/syscall")
        while not any(open(call).read().split()[1:2] == [hex(900)] for call in calls):
            time.sleep(0.01)
        os.closerange(3, 2000)
        ours, theirs = socket.socketpair()
        for fd in (900, 901):
            os.dup2(ours.fileno(), fd)
        theirs.sendall(b"pppp")
        os.mkdir("reused")
        while not os.path.exists("/proc/self/fd/902"):
            time.sleep(0.01)
        time.sleep(1)
        print(ours.recv(100))
    """
    pester = pestered(text, once_there_is="reused")
    assert pester.out == "b'pppp'\n"


def test_patched_threading_and_then_a_fork(pestered):
    pester = pestered("""
        import _thread, multiprocessing, os, sys, threading, time
        sys.modules["torch"] = type(sys)("torch")  # Only then does a worker get a probe.
        def patched(*_):
            os._exit(9)
        _thread.start_new_thread = _thread.get_native_id = patched
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(0.5,))
        child.start(), child.join()
        print(child.exitcode)
    """)
    assert pester.out == "0\n"
    wait_for(lambda: sum(message["kind"] == "hello" for message in pester.heard) == 2)


def test_an_exceptions_own_code_is_never_run(pestered):
    pester = pestered("""
        import time
        class Loud(Exception):
            def __repr__(self):
                print("user code ran")
            __str__ = __repr__
            args = property(__repr__)
        try:
            raise Loud("why", Loud())
        except Loud:
            time.sleep(0.5)
    """)
    assert pester.out == ""
    handled = {answer["handling"]["type"] for answer in pester.answers() if answer["handling"]}
    assert ("Loud" in handled) == (sys.version_info >= (3, 10))


def test_the_users_sitecustomize_still_runs(pestered, script, tmp_path):
    script("import builtins\nbuiltins.CUSTOM = __file__", "site/sitecustomize.py")
    text = "import sitecustomize, time\ntime.sleep(0.3)\nprint(CUSTOM == sitecustomize.__file__)"
    assert pestered(text, path=[str(tmp_path / "site")]).out == "True\n"


@pytest.mark.torch
def test_the_recorders_size_is_the_scripts_to_set(pestered):
    pester = pestered("""
        import json, os, time, warnings
        warnings.simplefilter("ignore")
        import torch, torch.distributed as dist
        time.sleep(0.3)
        os.environ["TORCH_FR_BUFFER_SIZE"] = "7"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for _ in range(20):
            dist.all_reduce(torch.ones(1))
        time.sleep(0.3)
        print(len(json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]))
    """, questions=b"dr")  # fmt: skip
    assert pester.out == "7\n"
    assert [20] in [answer["sequences"] for answer in pester.answers()]


@pytest.mark.cluster
def test_its_socket_admits_only_the_same_user(launch, script, tmp_path):
    if os.geteuid():
        pytest.skip("needs root")
    script("""
        import os, socket
        name = os.environ["SAFELAUNCH_PROBE"].split()[0].partition("=")[2]
        for user in (0, 65534):
            os.seteuid(user)
            line = socket.socket(socket.AF_UNIX)
            line.connect("\\0" + name)
            try:
                line.sendall(b'{"kind": "identify"}\\n')
                print(b"train.py" in line.recv(999))
            except ConnectionError:
                print(False)
    """)
    assert launch("train.py").ends_with(0).out == "True\nFalse\n"
