"""Help, completion, and what is said of a word in the wrong place."""

import shutil
import subprocess

import pytest
from support.harness import only_in_full


@pytest.mark.parametrize("command", ["doctor", "status", "explain"])
def test_each_command_is_in_the_help_and_has_its_own(launch, command):
    assert f"\n  {command}  " in launch("--help").ends_with(0).out
    own = launch(command, "--help").ends_with(0).out
    assert own.startswith(f"usage: safelaunch {command}") and "\nexample" in own


@pytest.mark.parametrize(("typed", "meant"), [("--gpus", "--devices"), ("--zebra", None)])
def test_an_unknown_option_gets_a_guess_only_if_one_is_close(launch, typed, meant):
    said = launch(typed, 2, "train.py").ends_with(125).err
    assert f"did you mean {meant}?" in said if meant else "did you mean" not in said


def test_our_option_after_the_script_is_the_scripts_and_gets_a_note(launch, script):
    script("import sys; print(sys.argv[1:])")
    job = launch("train.py", "--on-stall", "warn", "--lr", 1, "--notify=https://h/s3cret")
    assert "['--on-stall', 'warn', '--lr', '1'," in job.ends_with(0).out
    assert "write: safelaunch --on-stall warn '--notify=(hidden)' train.py --lr 1" in job.err
    assert "note" not in launch("train.py", "--debug", "--env", "prod").ends_with(0).err


_BASH = '. ./done; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _safelaunch; echo "${COMPREPLY[@]}"'


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("--on-s", "--on-stall"),
        ("--on-stall w", "warn"),
        ("--devices 2 --rest", "--restarts"),
        ("stat", "status"),
        ("train.py --on-s", ""),
    ],
)
def test_bash_completes(launch, script, tmp_path, typed, offered):
    script(launch("--completion", "bash").ends_with(0).out, "done")
    argv = ["bash", "-c", _BASH, "bash", "safelaunch", *typed.split()]
    assert subprocess.check_output(argv, cwd=tmp_path, text=True).strip() == offered


@pytest.mark.parametrize(
    ("shell", "line", "says"),
    [
        only_in_full("fish", "source done; complete -C 'safelaunch --on-stall w'", "warn"),
        only_in_full(
            "zsh", "autoload compinit; compinit -Du; . ./done; echo $_comps", "_safelaunch"
        ),
    ],
)
def test_other_shells_take_their_script(launch, script, tmp_path, shell, line, says):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    script(launch("--completion", shell).ends_with(0).out, "done")
    assert says in subprocess.check_output([shell, "-c", line], cwd=tmp_path, text=True)


def test_another_shell_is_refused(launch):
    assert "bash, zsh or fish" in launch("--completion", "csh").ends_with(125).err


def test_a_misspelt_command_gets_a_suggestion(launch):
    assert "did you mean `safelaunch status`?" in launch("stauts").ends_with(127).err
