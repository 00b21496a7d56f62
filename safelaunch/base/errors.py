"""safelaunch's own exit codes, and the exceptions that end a run with a message for the user."""

STALLED = 124  # safelaunch ended a hung job. `timeout` uses the same code.
REFUSED = 125  # The input was bad, or the job cannot work as asked.
CANNOT_RUN = 126  # The command exists but cannot be executed, as in a shell.
NOT_FOUND = 127  # The command does not exist, as in a shell.


class Refusal(Exception):
    """Bad input, or a job that cannot work as asked. The message names the cause and the fix."""

    outcome = "refused"  # for report.json
    hosts: tuple[str, ...] = ()  # the hosts at fault, if the job could work without them

    def __init__(self, problem: str, code: int = REFUSED, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem = problem
        self.code = code  # the exit code
        self.fix = fix


class Killed(Refusal):
    """The supervisor or its parent, the guard, was killed, and the survivor has ended the job."""

    outcome = "failed"


def exit_code(status: int) -> int:
    """Return a process's exit code as a shell shows it.

    A negative status means that a signal killed the process, which gives 128 plus its number.
    """
    return status if status >= 0 else 128 - status
