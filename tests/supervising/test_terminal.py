"""On a real terminal, under an interactive shell."""

import pytest
from support.harness import marked, only_in_full
from support.terminal import Terminal


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path).shows("ready> ")
    yield terminal
    assert not terminal.close()


def test_ctrl_c_interrupts_each_rank_once(terminal, script):
    script("""
        import time
        try:
            print("up", flush=True)
            time.sleep(9999)
        except KeyboardInterrupt:
            time.sleep(2)  # in which a second one would raise again
            print("cleaned")
    """)
    terminal.type("safelaunch --devices 2 train.py\n").shows("up").shows("up").type("\x03")
    terminal.shows("cleaned").shows("cleaned").exit_code_is(130)
    assert "Traceback" not in terminal.seen


def test_a_second_ctrl_c_cuts_the_grace_short(terminal, script):
    script("""
        import os, signal
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"no\\n"))
        print("up", flush=True)
        while True:
            pass
    """)
    terminal.type("safelaunch --grace 1h train.py\n").shows("up").type("\x03").shows("no\r")
    terminal.until_ctrl_c_is_taken().type("\x03").shows("a second Ctrl-C").exit_code_is(130)


@pytest.mark.slow
def test_one_ctrl_c_under_timeout_counts_once(terminal, script):
    script("""
        import time
        try:
            print("up", flush=True)
            time.sleep(9999)
        except KeyboardInterrupt:
            until = time.monotonic() + 3
            while time.monotonic() < until:
                pass
            print("saved")
    """)
    terminal.type("timeout --foreground 99 safelaunch train.py\n").shows("up").type("\x03")
    terminal.shows("saved").exit_code_is(130)


def test_ctrl_z_and_fg(terminal, script):
    script("print('up', flush=True)\nprint('hello', input())")
    terminal.type("safelaunch train.py\n").shows("up").type("\x1a").shows("Stopped")
    states = {
        open(f"/proc/{pid}/stat").read().split()[2]
        for pid in marked(terminal.mark)
        if pid != terminal.shell
    }
    assert "T" in states
    terminal.shows("ready> ").type("fg\n").shows("train.py").type("world\n").shows("hello world")
    terminal.exit_code_is(0)


@pytest.mark.parametrize(
    ("pause", "prompt"),
    [
        ("breakpoint()", "(Pdb) "),
        ("input('key? ')", "key? "),
        ("import IPython; IPython.embed()", "In ["),
    ],
)
@pytest.mark.slow
def test_the_clocks_stand_still_at_a_prompt(terminal, script, tmp_path, pause, prompt):
    script(f"""
        import os, time
        if os.environ["RANK"] == "0":
            {pause}
        else:
            while not os.path.exists("prompted"):
                time.sleep(0.1)
            time.sleep(7)
            print("lull over")
    """)
    terminal.type("safelaunch --devices 2 --stall-timeout 2 train.py\n").shows(prompt)
    (tmp_path / "prompted").touch()
    terminal.shows("lull over").type("exit\n" if "IPython" in pause else "continue\n").exit_code_is(
        0
    )


def test_ctrl_c_in_the_debugger_is_the_debuggers(terminal, script):
    script("import time\nbreakpoint()\nprint('went on')")
    terminal.type("safelaunch train.py\n").shows("(Pdb) ").type("\x03").shows("KeyboardInterrupt")
    terminal.type("time.sleep(2)\ncontinue\n").shows("went on").exit_code_is(0)


def test_quitting_the_debugger_is_no_crash(terminal, script, tmp_path):
    script("import os, time\nbreakpoint() if os.environ['RANK'] == '1' else time.sleep(9999)\npass")
    terminal.type("safelaunch --devices 2 train.py\n").shows("(Pdb)").type("q\n")
    terminal.shows("the debugger of rank 1 was quit").exit_code_is(1)
    assert "rank-crashed" not in terminal.seen and not (tmp_path / "safelaunch-runs").exists()


def test_ranks_see_the_terminal_and_the_report_is_in_colour(terminal, script):
    script(
        "import sys, time\nprint('tty', sys.stderr.isatty(), end='\\r', flush=True)\n"
        "time.sleep(999)"
    )
    terminal.type("safelaunch --stall-timeout 1 train.py\n").shows("tty True\r")
    terminal.shows("\x1b[1;31mstall").exit_code_is(124)
    terminal.type("NO_COLOR=1 safelaunch --stall-timeout 1 train.py\n")
    terminal.shows("safelaunch: stall [").exit_code_is(124)


@pytest.mark.parametrize(
    "options", ["", "--show-ranks 0", only_in_full("--log-ranks"), only_in_full("--via torchrun")]
)
def test_ranks_take_turns_in_the_debugger(terminal, script, options):
    script("import os\nrank = int(os.environ['RANK'])\nrank and breakpoint()\nprint(end='')\npass")
    terminal.type(f"safelaunch --devices 3 {options} train.py\n").shows("] (Pdb) ")
    first = int(terminal.seen[terminal.read_to - len("1] (Pdb) ")])
    terminal.type("next\n").shows(f"[rank {first}] (Pdb) ").type("p rank * 111\n").shows(
        f"{first * 111}"
    )
    terminal.type("continue\n").shows(f"[rank {3 - first}] (Pdb) ").type("p rank * 111\n")
    terminal.shows(f"{(3 - first) * 111}").type("continue\n").exit_code_is(0)


@pytest.mark.torch
def test_torchs_own_breakpoint_works_on_any_rank(terminal, script):
    script(
        "import torch.distributed as d\nd.init_process_group('gloo')\nd.breakpoint(1)\nd.barrier()"
    )
    terminal.type("safelaunch --devices 2 train.py\n").shows("[rank 1] (Pdb) ")
    terminal.type("p get_rank() * 111\n").shows("111\r\n[rank").type("continue\n").exit_code_is(0)


def test_a_shown_rank_keeps_its_terminal_and_a_hidden_ones_prompt_is_shown(terminal, script):
    script("import os\nprint(f'tty {os.isatty(1)}' if int(os.environ['RANK']) else input('key? '))")
    terminal.type("safelaunch --devices 2 --show-ranks 1 train.py\n").shows("tty True")
    terminal.shows("key? ").type("abc\n").shows("abc\r\nabc").exit_code_is(0)


def test_pudb_gets_the_terminal_on_any_rank(terminal, script):
    """This stands in for pudb, whose urwid cannot wait on the /dev/null that rank 1 is given."""
    script("", "pudb/__init__.py")
    interacts = "class Debugger:\n    def interaction(self): print('read', input())"
    script(interacts, "pudb/debugger.py")
    script("""
        import os
        if os.environ["RANK"] == "1":
            from pudb.debugger import Debugger
            print("up", flush=True), Debugger().interaction()
    """)
    terminal.type("safelaunch --devices 2 train.py\n").shows("up").type("next\n")
    terminal.shows("read next").exit_code_is(0)
