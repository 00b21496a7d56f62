"""What a stack, and the code around its lines, are taken to say."""

import ast

import pytest
from support.histories import LIBRARY

from safelaunch.explain import blocks
from safelaunch.model import Frame, stacks

CODE = """
def main():
    if rank == 0:
        save()
        def later():
            work()
    try:
        pass
    except KeyError:
        retry()
    except OSError:
        log(); raise
    finally:
        close()
"""


def test_the_blocks_around_a_line():
    around = {line: blocks.around(ast.parse(CODE), CODE.split("\n"), line) for line in range(1, 20)}
    kinds = {line: found[0].kind for line, found in around.items() if found}
    assert kinds == {
        4: "if",
        11: "cleanup",
        12: "cleanup",
        14: "cleanup",
    }
    assert [line for line in kinds if blocks.tests_the_rank(around[line][0])] == [4]


@pytest.mark.parametrize(
    ("test", "is_of_the_rank"),
    [
        ("dist.get_rank() == 0", True),
        ("args.local_rank in (-1, 0)", True),
        ("self.is_world_process_zero()", True),
        ("args.local_rank != -1", False),
        ("rank is not None", False),
        ("len(ranking) > 3", False),
    ],
)
def test_a_test_of_the_rank(test, is_of_the_rank):
    lines = [f"if {test}:", "    save()"]
    (block,) = blocks.around(ast.parse("\n".join(lines)), lines, 2)
    assert blocks.tests_the_rank(block) is is_of_the_rank


def test_installed_code_is_named_by_its_package():
    assert (
        stacks.place_of(Frame(f"{LIBRARY}/litgpt/data/base.py", 7, "f")) == "litgpt/data/base.py:7"
    )
    assert stacks.place_of(Frame("/home/u/data/base.py", 7, "f")) == "base.py:7"


def test_an_installed_programs_line_stands_in_for_the_users():
    files = [f"{LIBRARY}/torch/x.py", f"{LIBRARY}/litgpt/y.py", "/env/bin/litgpt"]
    assert (
        stacks.innermost_user_frame(tuple(Frame(file, 1, "f") for file in files)).file == files[1]
    )


def test_code_that_the_compiler_wrote_is_not_the_users_line():
    files = [f"{LIBRARY}/torch/_ops.py", "/tmp/torchinductor_u/xx/cxx.py", "/home/u/train.py"]
    stack = tuple(Frame(file, 1, "f") for file in files)
    assert stacks.innermost_user_frame(stack) == stack[2]
