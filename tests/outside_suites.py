"""Run other projects' test suites under their usual launcher and under safelaunch, and compare.

    python tests/outside_suites.py [NAME...]

The suites are those that come installed with CPython, accelerate and torch. CPython's modules run
twice under safelaunch: as the rank, and in a helper process below it. It prints each test whose
outcome differs, and exits 1 if there is any.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from support.harness import Job

CPYTHON_MODULES = "argparse atexit cmd_line faulthandler subprocess threading".split()
# Some builds leave out the packages that `python -m test` needs for these, so we load them.
RUNS_MULTIPROCESSINGS_TESTS = """
import unittest
from test._test_multiprocessing import install_tests_in_module_dict
install_tests_in_module_dict(globals(), "fork")
if __name__ == "__main__":
    unittest.main()
"""
ACCELERATE_SCRIPTS = "test_script test_ops test_sync".split()
TORCH_TESTS = """test_all_reduce_sum test_broadcast test_barrier_group test_send_recv test_isend
    test_all_gather test_gather_object test_scatter test_batch_isend_irecv_gloo
    test_DistributedDataParallelCPU test_monitored_barrier_gloo test_destroy_group
    test_barrier_timeout_global test_new_subgroups_by_enumeration""".split()
RUNS_TORCHS_TESTS = """
import os, tempfile
folder = os.environ.setdefault("TEMP_DIR", tempfile.mkdtemp(dir=os.getcwd()))
os.makedirs(f"{folder}/barrier", exist_ok=True)
os.makedirs(f"{folder}/test_dir", exist_ok=True)
os.environ.update(BACKEND="gloo", WORLD_SIZE="2")
import unittest
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

class Gloo(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()

if __name__ == "__main__":
    unittest.main()
"""
# Each of these is listed in docs/moving.md. All are in a rank: a helper may have none.


class Suite(NamedTuple):
    reference: list  # the usual command
    ours: list  # what follows `safelaunch`
    script: str = ""  # the text of train.py, if the commands name one


def all_suites():
    suites = {}
    cpythons = {name: (["-m", "test", "-v", f"test_{name}"], "") for name in CPYTHON_MODULES}
    cpythons["multiprocessing"] = ["train.py", "-v"], RUNS_MULTIPROCESSINGS_TESTS
    for name, (words, script) in cpythons.items():
        as_a_helper = ["sh", "-c", 'python "$@"; exit $?', "sh", *words]
        suites[f"{name} in a rank"] = Suite(["python", *words], words, script)
        suites[f"{name} in a helper"] = Suite(["python", *words], as_a_helper, script)
    for name in ACCELERATE_SCRIPTS:
        words = ["--standalone", "--nproc_per_node=2"]
        words += ["-m", f"accelerate.test_utils.scripts.{name}"]
        suites[f"accelerate {name}"] = Suite(["torchrun", *words], words)
        suites[f"accelerate {name}, --devices"] = Suite(
            ["torchrun", *words], ["--devices=2", *words[2:]]
        )
    words = ["train.py", "-v", *(f"Gloo.{name}" for name in TORCH_TESTS)]
    suites["torch distributed"] = Suite(["python", *words], words, RUNS_TORCHS_TESTS)
    return suites


def outcomes(command, script):
    """Run a suite. Return its exit code, the number of tests, and the names of failed ones."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(script)
        env = {"ACCELERATE_USE_CPU": "true"}
        with Job([], Path(folder), env, program=command) as job:
            code = job.wait(seconds=1800)
            text = job.out + job.err
    failed = set(re.findall(r"(?m)^(?:FAIL|ERROR): (\w+)", text))
    ran = sum(map(int, re.findall(r"(?m)^Ran (\d+) tests?", text)))
    return code, ran, failed


def differences(name, known_references=None):
    """Return what differs for one suite, in words."""
    suite = all_suites()[name]
    known_references = {} if known_references is None else known_references
    key = tuple(suite.reference)
    if key not in known_references:
        known_references[key] = outcomes(suite.reference, suite.script)
    code, ran, failed = known_references[key]
    our_code, our_ran, our_failed = outcomes(["safelaunch", *suite.ours], suite.script)
    print(f"{name}: exit {code} and {our_code}, {ran} and {our_ran} tests", flush=True)
    found = sorted(failed ^ our_failed)
    if code and not ran:
        found.append("the suite does not run under its usual launcher")
    if ran != our_ran:
        found.append(f"{our_ran} tests ran, and not {ran}")
    if code != our_code and not found:
        found.append(f"exit code {our_code}, and not {code}")
    return found


def main(names):
    references, has_differences = {}, False
    for name in all_suites():
        if names and not any(each in name for each in names):
            continue
        for difference in differences(name, references):
            has_differences = True
            print(f"  {difference}", flush=True)
    return has_differences


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
