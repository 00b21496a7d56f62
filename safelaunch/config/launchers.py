"""The command line of a launcher that we run: how many nodes it wants, and where each stands."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from .command import Command


class Options(NamedTuple):
    """A launcher's names for these."""

    nodes: str
    node: str
    address: str
    port: str


_TORCHRUNS = Options("--nnodes", "--node_rank", "--master_addr", "--master_port")
_ACCELERATES = Options(
    "--num_machines", "--machine_rank", "--main_process_ip", "--main_process_port"
)
_OPTIONS = {
    "torchrun": _TORCHRUNS,
    "torch.distributed.run": _TORCHRUNS,
    "torch.distributed.launch": _TORCHRUNS,
    "accelerate": _ACCELERATES,
    "accelerate-launch": _ACCELERATES,
    "accelerate.commands.launch": _ACCELERATES,
    "fabric": Options("--num_nodes", "--node_rank", "--main_address", "--main_port"),
}
_BEFORE_THE_TARGET = ("-m", "--module", "--no_python", "--standalone", "--")


class LauncherLine:
    """Of a launcher that has to be started once on each node."""

    def __init__(self, command: Command) -> None:
        self.argv = list(command.argv)
        self.names = _OPTIONS[command.name]
        names = [os.path.basename(word) for word in self.argv]
        self._start = names.index(command.name) + 1 if command.name in names else 1
        self._start += self.argv[self._start : self._start + 1] in (["launch"], ["run"])
        self._found = list(self._options())

    def _options(self) -> Iterator[tuple[str, str, range]]:
        """The name, value and place of each, up to the script."""
        argv = self.argv
        at = self._start
        while at < len(argv) and argv[at].startswith("-"):
            name, equals, value = argv[at].partition("=")
            name = name[:2] + name[2:].replace("-", "_")
            following = "".join(argv[at + 1 : at + 2])
            is_a_value = not following.startswith("-") and not following.endswith((".py", ".sh"))
            size = 1 if equals or name in _BEFORE_THE_TARGET or not is_a_value else 2
            yield name, following if size == 2 else value, range(at, at + size)
            at += size

    def value(self, option: str) -> str:
        return next((value for name, value, _ in reversed(self._found) if name == option), "")

    def placed(self, node: int, address: str, port: int) -> list[str]:
        """The same line, for one node of the job."""
        names = self.names
        values = {names.node: str(node), names.address: address, names.port: str(port)}
        is_dynamic = names is _TORCHRUNS and self.value("--rdzv_backend") == "c10d"
        if is_dynamic and not self.value("--rdzv_endpoint"):
            values["--rdzv_endpoint"] = f"{address}:{port}"
        dropped = {at for name, _, places in self._found if name in values for at in places}
        rest = [word for at, word in enumerate(self.argv) if at not in dropped]
        ours = [f"{name}={value}" for name, value in values.items()]
        return [*rest[: self._start], *ours, *rest[self._start :]]


def line_of(command: Command) -> LauncherLine | None:
    return LauncherLine(command) if command.name in _OPTIONS else None
