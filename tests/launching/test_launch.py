"""It is `python`: the words, streams, variables and exit codes of a script."""

import json
import os
import subprocess
import sys

import pytest

SHOW = """
    import json, os, sys
    seen = {"argv": sys.argv, "env": dict(os.environ), "path": sys.path, "name": __name__}
    with open(f"seen{os.environ.get('RANK', '')}.json", "w") as file:
        json.dump(seen, file)
"""


@pytest.fixture
def seen(script, tmp_path):
    script(SHOW)
    return lambda rank="": json.loads((tmp_path / f"seen{rank}.json").read_text())


def test_words_reach_the_script_verbatim(launch, seen):
    words = ["--config", "c.yaml", "--gpu", "0,1,2,3", "prompt=a b c", "", "$HOME; `x`", "--help"]
    job = launch("train.py", *words).ends_with(0)
    assert seen()["argv"] == ["train.py", *words]
    assert job.err == "safelaunch: starting 1 process (no --devices)\n"


def test_a_lone_script_sees_what_it_sees_under_python(launch, seen):
    launch("train.py", program=[sys.executable]).ends_with(0)
    plain = seen()
    launch("train.py").ends_with(0)
    assert (seen()["path"], seen()["name"]) == (plain["path"], "__main__")
    added = seen()["env"].keys() - plain["env"].keys()
    ours = {f"SAFELAUNCH_{name}" for name in ("RUN_ID", "RESTART_COUNT", "PROBE", "PROBE_PID")}
    assert added - {"PYTHONPATH"} == ours


def test_a_traceback_is_pythons_own_and_nothing_is_added(launch, script, tmp_path):
    script("def main():\n    raise KeyError('x')\nmain()")
    plain = launch("train.py", program=[sys.executable]).ends_with(1)
    job = launch("train.py").ends_with(1)
    assert job.err.partition("\n")[2] == plain.err
    assert not (tmp_path / "safelaunch-runs").exists()


@pytest.mark.parametrize(
    "words",
    [
        ["-m", "train"],
        ["-u", "-X", "utf8", "-Wignore", "train.py"],
        ["--", "python", "train.py"],
        ["bash", "-c", "python train.py"],
        ["-c", "import train"],
        ["safelaunch", "train.py"],
        ["-m", "safelaunch", "train.py"],
    ],
    ids=" ".join,
)
def test_each_form_runs_once_per_rank(launch, seen, words):
    launch("--devices", 2, *words).ends_with(0)
    assert [seen(rank)["env"]["WORLD_SIZE"] for rank in (0, 1)] == ["2", "2"]


def test_python_dash_m_safelaunch_ignores_the_users_modules(launch, seen, script):
    script("raise SystemExit('shadowed')", "selectors.py")
    launch("train.py", program=[sys.executable, "-m", "safelaunch"]).ends_with(0)
    assert seen()["argv"] == ["train.py"]


def test_ranks_get_torchruns_variables(launch, seen):
    job = launch("--debug", "--env", "A=b c=d", "train.py", "--devices", 3).ends_with(0)
    envs = [seen(rank)["env"] for rank in range(3)]
    assert [env["LOCAL_RANK"] for env in envs] == ["0", "1", "2"]
    for name in ("SAFELAUNCH_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"):
        assert len({env[name] for env in envs}) == 1
    threads = str(max(1, len(os.sched_getaffinity(0)) // 3))
    wanted = {"A": "b c=d", "NODE_RANK": "0", "LOCAL_WORLD_SIZE": "3", "OMP_NUM_THREADS": threads}
    wanted.update(NCCL_DEBUG="INFO", TORCH_DISTRIBUTED_DEBUG="INFO")
    assert wanted.items() <= envs[2].items()
    started, warning = job.err.splitlines()
    assert started == "safelaunch: starting 3 ranks (from --devices after the script)"
    assert warning.startswith("safelaunch: warning: no rank joined a process group, so all 3")


@pytest.mark.parametrize("value", ["0", "cuda:0", "-1"])
def test_other_devices_values_are_the_scripts_alone_and_get_a_note(launch, seen, value):
    job = launch("train.py", "--devices", value).ends_with(0)
    assert seen()["argv"][1:] == ["--devices", value]
    assert f"only the script gets `--devices {value}`" in job.err


@pytest.mark.parametrize(("value", "gpus"), [("auto", "4,5"), ("1,0", "5,4")])
def test_every_form_of_devices_is_read_after_the_script(launch, seen, value, gpus):
    launch("train.py", "--devices", value, env={"CUDA_VISIBLE_DEVICES": "4,5"}).ends_with(0)
    assert (seen(1)["env"]["WORLD_SIZE"], seen(1)["env"]["CUDA_VISIBLE_DEVICES"]) == ("2", gpus)


def test_a_script_that_takes_a_list_of_devices_picks_those_gpus_itself(launch, script):
    script("""
        import argparse, os
        parser = argparse.ArgumentParser()
        parser.add_argument("--devices")
        print(parser.parse_args().devices, os.environ["CUDA_VISIBLE_DEVICES"])
    """)
    job = launch("train.py", "--devices", "1,2", env={"CUDA_VISIBLE_DEVICES": "4,5,7"})
    assert job.ends_with(0).out == "1,2 4,5,7\n" * 2


def test_a_script_that_fails_on_the_flag_with_a_bare_assert_is_told_to_put_it_first(launch, script):
    script(
        "import sys\nfor word in sys.argv[1:]:\n    assert not word.startswith('--')", "words.py"
    )
    script("exec(open('words.py').read())")
    assert "safelaunch --devices 2 train.py" in launch("train.py", "--devices", 2).ends_with(1).err


def test_a_list_picks_among_the_visible_gpus(launch, seen):
    launch("--devices", "0,2", "train.py", env={"CUDA_VISIBLE_DEVICES": "4,5,7"}).ends_with(0)
    assert seen(1)["env"]["CUDA_VISIBLE_DEVICES"] == "4,7"


def test_stray_rank_variables_are_dropped(launch, seen):
    job = launch("train.py", env={"LOCAL_RANK": 0, "WORLD_SIZE": 4}).ends_with(0)
    assert not {"LOCAL_RANK", "WORLD_SIZE", "RANK"} & seen()["env"].keys()
    assert "dropped LOCAL_RANK, WORLD_SIZE" in job.err


@pytest.mark.parametrize(
    ("parser", "printed"),
    [
        ("print(parser.parse_args())", "Namespace(rate='2')"),
        ("print(parser.parse_known_args()[1])", "['--devices', '2']"),
        ("parser.add_argument('--devices'); print(parser.parse_args().devices)", "2"),
    ],
)
def test_argparse_gets_devices_only_if_it_has_that_option(launch, script, parser, printed):
    script(
        "import argparse\nparser = argparse.ArgumentParser()\n"
        f"parser.add_argument('--rate')\n{parser}"
    )
    assert launch("train.py", "--devices", 2, "--rate", 2).ends_with(0).out == f"{printed}\n" * 2


PARSERS = {
    "click": "import click\n@click.command()\n@click.option('--rate')\n{option}\n"
    "def main(rate, devices=None): print(rate, devices)\nmain()",
    "click's group": "import click\n@click.group()\ndef main(): pass\n@main.command()\n"
    "@click.option('--rate')\n{option}\ndef fit(rate, devices=None): print(rate, devices)\nmain()",
    "typer": "import typer\ndevices = None\ndef main(rate: int = 0{parameter}):"
    " print(rate, devices)\ntyper.run(main)",
    "fire": "import fire\ndevices = None\ndef main(rate=0{parameter}): print(rate, devices)\n"
    "fire.Fire(main)",
    "absl": "from absl import app, flags\nflags.DEFINE_integer('rate', 0, '')\n{flag}\n"
    "app.run(lambda _: print(flags.FLAGS.rate, getattr(flags.FLAGS, 'devices', None)))",
}
ITS_OWN = {
    "option": "@click.option('--devices')",
    "parameter": ", devices: int = 0",
    "flag": "flags.DEFINE_integer('devices', 0, '')",
}


@pytest.mark.parametrize("has_it", [False, True])
@pytest.mark.parametrize("parser", PARSERS)
def test_other_parsers_get_devices_only_if_they_have_it(launch, script, parser, has_it):
    script(PARSERS[parser].format_map(ITS_OWN if has_it else dict.fromkeys(ITS_OWN, "")))
    command = ["fit"] if "group" in parser else []
    job = launch("train.py", *command, "--devices", 2, "--rate", 5).ends_with(0)
    assert job.out == f"5 {2 if has_it else None}\n" * 2


def test_a_script_that_passes_its_words_on_keeps_devices(launch, script):
    script("""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("rest", nargs=argparse.REMAINDER)
        print(*parser.parse_args().rest)
    """)
    assert launch("train.py", "tool", "--devices", 1).ends_with(0).out == "tool --devices 1\n"
    assert launch("train.py", "--devices", 1, "tool").ends_with(0).out == "tool\n"


def test_devices_with_several_values_is_the_scripts_alone(launch, seen):
    launch("train.py", "--devices", 2, 3).ends_with(0)
    assert seen()["argv"][1:] == ["--devices", "2", "3"]


def test_a_shards_number_is_kept_or_its_loss_is_told(launch, seen):
    env = {"RANK": 1, "WORLD_SIZE": 4}
    assert launch("train.py", env=env).ends_with(0).err.count("\n") == 1
    assert seen(1)["env"]["WORLD_SIZE"] == "4"
    job = launch("--devices", 2, "train.py", env=env).ends_with(0)
    assert "RANK=1 and WORLD_SIZE=4 are replaced" in job.err


@pytest.mark.torch
def test_a_pasted_torchrun_line_is_unbuffered_and_obeys_python_exec(launch, script):
    script('#!/bin/sh\necho mine\nexec python "$@"', "mine")
    script("import time\nprint('up')\ntime.sleep(9999)")
    job = launch("--nproc_per_node=1", "train.py", env={"PYTHON_EXEC": "./mine"}).prints("up\n")
    assert job.out == "mine\nmine\nup\n"  # torchrun runs under that Python too.


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"SAFELAUNCH_STAL_TIMEOUT": 5}, "did you mean SAFELAUNCH_STALL_TIMEOUT?"),
        ({"SAFELAUNCH_LEADER": "x"}, "SAFELAUNCH_LEADER is ignored"),
        ({"SAFELAUNCH_LEADER": "[]"}, "SAFELAUNCH_LEADER is ignored"),
    ],
)
def test_a_stray_variable_of_ours_gets_a_note(launch, script, env, says):
    assert says in launch(script(""), env=env).ends_with(0).err


@pytest.mark.parametrize(
    "text",
    ["restarts = " + "9" * 9000, "grace = 0x" + "f" * 9000, "a" + ".a" * 20_000 + " = 1"],
    ids=["decimal", "hexadecimal", "dotted key"],
)
def test_an_absurd_settings_file_is_refused_in_a_line_under_a_memory_cap(launch, script, text):
    script(text, "safelaunch.toml")
    job = launch(script(""), before=["prlimit", "--as=400000000"]).ends_with(125)
    assert job.err.startswith("safelaunch: safelaunch.toml") and job.err.count("\n") == 1
    assert len(job.err) < 300


@pytest.mark.cluster
def test_it_exits_in_a_pid_namespace_with_the_hosts_proc(launch, script):
    script(
        "import os, time\nos.system('sleep 9999 &')\n"
        "exit(7) if os.environ['RANK'] == '1' else time.sleep(9999)"
    )
    before = ["unshare", "--pid", "--fork", "sh", "-c", '"$@"; exit $?', "sh"]
    job = launch("--devices", 2, "train.py", before=before).ends_with(7)
    assert "--mount-proc" in job.err and "did not exit at SIGKILL" not in job.err


@pytest.mark.parametrize(
    ("text", "is_the_flag"),
    [
        ("getopt.getopt(sys.argv[1:], 'v')", True),
        ("_, verbose = sys.argv", True),
        ("sys.exit('usage: train.py [-v]')", True),
        ("import a_missing_package", False),
    ],
)
def test_another_parser_that_fails_on_devices_gets_the_line_to_use(
    launch, script, text, is_the_flag
):
    job = launch(script(f"import getopt, sys\n{text}"), "-v", "--devices", 2).ends_with(1)
    assert ("safelaunch --devices 2 train.py -v\n" in job.err) == is_the_flag, job


def test_only_rank_0_gets_standard_input_and_output_is_untouched(launch, script):
    script(
        "import os, sys\nsys.stdout.buffer.write(os.environb[b'RANK'] + sys.stdin.buffer.read())"
    )
    job = launch("--devices", 2, "train.py", stdin=subprocess.PIPE)
    job.process.communicate(b"\xff\x00")
    assert job.ends_with(0).out_bytes in (b"0\xff\x001", b"10\xff\x00")


def test_closed_streams_do_not_become_our_sockets(launch, script, tmp_path):
    script(
        "import os\nopen('fds', 'w').write(' '.join(os.readlink(f'/proc/self/fd/{n}') for "
        "n in (0, 1)))"
    )
    launch("train.py", before=["sh", "-c", 'exec "$@" <&- >&-', "sh"]).ends_with(0)
    assert (tmp_path / "fds").read_text() == "/dev/null /dev/null"


def test_success_leaves_no_file_unless_asked(launch, script, tmp_path):
    launch("--devices", 2, script("")).ends_with(0)
    assert not (tmp_path / "safelaunch-runs").exists()
    report = launch("--devices", 2, "--run-dir", "run", "train.py").ends_with(0).report
    assert (report["outcome"], report["cause"], len(report["ranks"])) == ("succeeded", None, 2)


def test_another_interpreter_can_be_named(launch, script):
    script('#!/bin/sh\necho "mine: $*"', "bin/mypython")
    assert (
        launch("--python", "bin/mypython", script(""), "x").ends_with(0).out == "mine: train.py x\n"
    )


def test_no_probe_puts_nothing_inside(launch, script):
    script(
        "import os, sys\nprint(len(os.listdir('/proc/self/task')), '_safelaunch_probe' in "
        "sys.modules)"
    )
    assert launch("--no-probe", "train.py").ends_with(0).out == "1 False\n"
    assert launch("train.py").ends_with(0).out == "2 True\n"


def test_dry_run_starts_nothing_and_tells_where_values_came_from(launch, script, tmp_path):
    script('grace = "1m"\n[env]\nHF_TOKEN = "hunter2"', "safelaunch.toml")
    words = ["--dry-run", "--devices", 2, script("open('ran', 'w')")]
    out = launch(*words, env={"SAFELAUNCH_ON_STALL": "warn"}).ends_with(0).out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "grace = 1m (from safelaunch.toml: grace)" in lines
    assert "on-stall = warn (from SAFELAUNCH_ON_STALL)" in lines
    assert "stall-timeout = auto (default)" in lines
    assert "rank 1: LOCAL_RANK=1 RANK=1 ROLE_RANK=1" in lines
    assert "hunter2" not in out
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        (["absent.py"], 127, "absent.py was not found"),
        (["."], 126, "is a folder"),
        (["tool.sh"], 126, "chmod +x"),
        (["--python", "/no/python", "train.py"], 127, "--python /no/python was not found"),
        (["--devices", "0", "train.py"], 125, "a number of ranks from 1"),
        (["--devices", "3", "train.py"], 125, "needs 3 GPUs"),
        (["--stall-timeout", "soon\x1b[2J", "train.py"], 125, "a duration"),
        (["--stal-timeout", "5", "train.py"], 125, "did you mean --stall-timeout"),
        (["--env", "NOEQUALS", "train.py"], 125, "NAME=VALUE"),
        (["--via", "srun", "train.py"], 125, "needs a Slurm job"),
        (["--nodes", "2", "train.py"], 125, "needs --master-addr"),
        (["--grace"], 125, "needs a value"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(launch, script, tmp_path, words, code, says):
    script("open('ran', 'w')")
    script("echo", "tool.sh")
    job = launch("--run-dir", "run", *words, env={"CUDA_VISIBLE_DEVICES": "0,1"}).ends_with(code)
    assert says in job.err
    assert job.err.count("\n") == 1 and job.err[:-1].isprintable()
    assert (job.report["outcome"], job.report["exit_code"]) == ("refused", code)
    assert not (tmp_path / "ran").exists()


def test_a_program_with_a_dead_interpreter_is_not_found(launch, script):
    assert "cannot be run" in launch("./" + script("#!/no/shell", "tool")).ends_with(127).err


def test_without_proc_it_launches_and_says_what_it_cannot_do(launch, script):
    """As on macOS, which is only simulated here."""
    as_mac = (
        "import sys, psutil, urllib.request; sys.platform = 'darwin'; "
        "from safelaunch.main import main; exit(main())"
    )
    script("import os\nprint('ran')\nexit(int(os.environ['RANK']) * 7)")
    job = launch("--devices", 2, "train.py", program=[sys.executable, "-c", as_mac]).ends_with(7)
    assert "ran" in job.out and "stalls are not" in job.err


JOINS = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
TRAINER_ON_CPU = """
    import torch
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, rows):
            return {"loss": super().forward(rows).pow(2).mean()}

    rows = [{"rows": row} for row in torch.randn(16, 4)]
    arguments = TrainingArguments("out", save_strategy="no")
    Trainer(Model(4, 1), arguments, train_dataset=rows).train()
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("text", "is_told"),
    [
        pytest.param(JOINS, True, id="unused"),
        pytest.param(JOINS + "dist.all_reduce(torch.ones(1))", False, id="one collective"),
        pytest.param(
            JOINS + "(dist.send, dist.recv)[dist.get_rank()](torch.ones(1), 1 - dist.get_rank())",
            False,
            id="one message",
            marks=pytest.mark.full,
        ),
        pytest.param(TRAINER_ON_CPU, True, id="a Trainer on CPU", marks=pytest.mark.full),
    ],
)
def test_ranks_that_never_use_their_group_get_a_warning(launch, script, text, is_told):
    job = launch("--devices", 2, script(text)).ends_with(0)
    assert ("the ranks never used their process group, so all 2 ran" in job.err) == is_told, job
