"""safelaunch's own exit codes, and the error that carries one."""

STALLED = 124
REFUSED = 125
CANNOT_RUN = 126
NOT_FOUND = 127


class Refusal(Exception):
    """Bad input, or a job that cannot work as asked. The message names the cause and the fix."""

    def __init__(self, message: str, code: int = REFUSED) -> None:
        super().__init__(message)
        self.code = code
