"""Exit codes, and the error that carries one of safelaunch's own."""

STALLED = 124
REFUSED = 125
CANNOT_RUN = 126
NOT_FOUND = 127


class Refusal(Exception):
    """Bad input, or a job that cannot work as asked. The message names the cause and the fix."""

    outcome = "refused"
    hosts: tuple[str, ...] = ()  # at fault, if the job could work without them

    def __init__(self, problem: str, code: int = REFUSED, fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem, self.code, self.fix = problem, code, fix


class Killed(Refusal):
    """One of safelaunch's two processes was killed, and the other has ended the job."""

    outcome = "failed"


def exit_code(status: int) -> int:
    """As a shell shows it. A negative status is the signal that killed the process."""
    return status if status >= 0 else 128 - status
