"""Reads and edits the command line of a launcher that the user runs under safelaunch.

torchrun, accelerate and fabric must be started once on each node, each time with that node's
number. For `safelaunch torchrun --nnodes 2 train.py` in a Slurm job, safelaunch does that through
srun. `plan/` reads the number of nodes from the line, and `starters/local.py` then adds each node's
number and the master's address.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from .command import Command


class OptionNames(NamedTuple):
    """What a launcher calls the options that place a node in its job."""

    nodes: str  # how many nodes there are
    node: str  # this node's number
    address: str  # of the master
    port: str


class _ParsedOption(NamedTuple):
    name: str  # spelt with underscores, as in --node_rank
    value: str
    positions: range  # of its one or two words on the line


_TORCHRUN = OptionNames("--nnodes", "--node_rank", "--master_addr", "--master_port")
_ACCELERATE = OptionNames(
    "--num_machines", "--machine_rank", "--main_process_ip", "--main_process_port"
)
_OPTION_NAMES = {
    "torchrun": _TORCHRUN,
    "torch.distributed.run": _TORCHRUN,
    "torch.distributed.launch": _TORCHRUN,
    "accelerate": _ACCELERATE,
    "accelerate-launch": _ACCELERATE,
    "accelerate.commands.launch": _ACCELERATE,
    "fabric": OptionNames("--num_nodes", "--node_rank", "--main_address", "--main_port"),
}
# These take no value, and often come right before a module or program, which would look like one.
_SWITCHES = ("-m", "--module", "--no_python", "--standalone", "--")


class LauncherLine:
    """The command line of a launcher that has to be started once on each node."""

    def __init__(self, command: Command) -> None:
        self.argv = list(command.argv)
        self.names = _OPTION_NAMES[command.name]
        basenames = [os.path.basename(word) for word in self.argv]
        start = basenames.index(command.name) + 1 if command.name in basenames else 1
        if self._word_at(start) in ("launch", "run"):  # `accelerate launch`, `fabric run`
            start += 1
        self._options_start = start
        self._options = list(self._parse_options())

    def _word_at(self, index: int) -> str:
        """Return the word at an index, or an empty string if the line ends before it."""
        return self.argv[index] if index < len(self.argv) else ""

    def _parse_options(self) -> Iterator[_ParsedOption]:
        """Yield the launcher's options, up to the script's name.

        We do not know all of a launcher's options. So the word after one is taken as its value,
        unless it looks like another option or like a script.
        """
        index = self._options_start
        while self._word_at(index).startswith("-"):
            name, equals, value = self.argv[index].partition("=")
            name = name[:2] + name[2:].replace("-", "_")
            following = self._word_at(index + 1)
            is_a_value = not following.startswith("-") and not following.endswith((".py", ".sh"))
            end = index + 1
            if is_a_value and not equals and name not in _SWITCHES:
                value = following
                end += 1
            yield _ParsedOption(name, value, range(index, end))
            index = end

    def value(self, option: str) -> str:
        """Return the last value that is given for an option, or an empty string."""
        return next((each.value for each in reversed(self._options) if each.name == option), "")

    def placed(self, node: int, address: str, port: int) -> list[str]:
        """Return the line for one node, with its number and the master's address filled in."""
        names = self.names
        values = {names.node: str(node), names.address: address, names.port: str(port)}
        is_dynamic = names is _TORCHRUN and self.value("--rdzv_backend") == "c10d"
        if is_dynamic and not self.value("--rdzv_endpoint"):
            values["--rdzv_endpoint"] = f"{address}:{port}"
        replaced: set[int] = set()
        for option in self._options:
            if option.name in values:
                replaced.update(option.positions)
        kept = [word for index, word in enumerate(self.argv) if index not in replaced]
        added = [f"{name}={value}" for name, value in values.items()]
        return [*kept[: self._options_start], *added, *kept[self._options_start :]]


def line_of(command: Command) -> LauncherLine | None:
    """Return a command's parsed line, or None if it is not a launcher whose options we know."""
    return LauncherLine(command) if command.name in _OPTION_NAMES else None
