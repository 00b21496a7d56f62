"""What a stack, and the code around its lines, are taken to say."""

import ast

from histories import LIBRARY

from safelaunch.explain import marks, stacks
from safelaunch.model import Frame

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


def test_marks():
    marked = {line: marks.of_line(ast.parse(CODE), line) for line in range(1, 20)}
    wanted = {3: "guarded", 4: "guarded", 11: "cleans", 12: "cleans", 14: "cleans"}
    assert {line: found[0] for line, found in marked.items() if found} == wanted


def test_an_installed_programs_line_stands_in_for_the_users():
    files = [f"{LIBRARY}/torch/x.py", f"{LIBRARY}/litgpt/y.py", "/env/bin/litgpt"]
    assert stacks.users_frame(tuple(Frame(file, 1, "f") for file in files)).file == files[1]


def test_code_that_the_compiler_wrote_is_not_the_users_line():
    files = [f"{LIBRARY}/torch/_ops.py", "/tmp/torchinductor_u/xx/cxx.py", "/home/u/train.py"]
    stack = tuple(Frame(file, 1, "f") for file in files)
    assert stacks.users_frame(stack) == stack[2]
