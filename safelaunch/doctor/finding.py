"""The result of one check."""

from typing import NamedTuple

OK, WARNING, FAILED, NOT_APPLICABLE = "ok", "warning", "failed", "not applicable"


class Finding(NamedTuple):
    check: str
    status: str
    saw: str
    consequence: str = ""
    fix: str = ""
    cure: str = ""  # NAME=VALUE, which a launch exports to work around it
    hosts: tuple[str, ...] = ()  # at fault, if that is known

    @property
    def variables(self) -> dict[str, str]:
        return dict([self.cure.partition("=")[::2]]) if self.cure else {}

    @property
    def is_wrong(self) -> bool:
        return self.status in (WARNING, FAILED)


def warning_if(is_wrong: object, check: str, saw: str, consequence: str, fix: str) -> Finding:
    return Finding(check, WARNING, saw, consequence, fix) if is_wrong else Finding(check, OK, saw)
