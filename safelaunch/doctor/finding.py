"""The `Finding` record: the result of one of doctor's checks."""

from typing import NamedTuple

OK, WARNING, FAILED, NOT_APPLICABLE = "ok", "warning", "failed", "not applicable"


class Finding(NamedTuple):
    """The result of one check. The field names are also the keys of `doctor --json`."""

    check: str  # the check's name
    status: str  # OK, WARNING, FAILED or NOT_APPLICABLE
    saw: str  # what the check found
    consequence: str = ""  # what that does to a job, if it is a problem
    fix: str = ""  # what the user should do about it
    cure: str = ""  # NAME=VALUE, if a launch can work around the problem by exporting that
    hosts: tuple[str, ...] = ()  # the hosts at fault, if they are known

    @property
    def variables(self) -> dict[str, str]:
        """`cure` as variables to export. Empty if there is no workaround."""
        if not self.cure:
            return {}
        name, _, value = self.cure.partition("=")
        return {name: value}

    @property
    def is_wrong(self) -> bool:
        """Whether the check found a problem."""
        return self.status in (WARNING, FAILED)


def warning_if(is_wrong: object, check: str, saw: str, consequence: str, fix: str) -> Finding:
    """Return a warning if `is_wrong` is true, and else an OK finding with only what was seen."""
    return Finding(check, WARNING, saw, consequence, fix) if is_wrong else Finding(check, OK, saw)
