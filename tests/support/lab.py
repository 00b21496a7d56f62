"""A real Slurm cluster in network namespaces, by way of tests/slurm-lab."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from support.harness import clean_environment, wait_for

TOOL = str(Path(__file__).parents[1] / "slurm-lab")


def is_possible():
    return not os.geteuid() and all(map(shutil.which, ("slurmctld", "slurmd", "srun", "ip", "nft")))


class Lab:
    def __init__(self, nodes):
        self.name, self.nodes = f"t{uuid.uuid4().hex[:6]}", [f"n{n + 1}" for n in range(nodes)]
        self.state = Path(tempfile.gettempdir()) / f"slurm-{self.name}"
        self._tool = ["env", f"SLURM_LAB={self.name}", TOOL]

    def __enter__(self):
        try:
            subprocess.run(
                [*self._tool, "up", str(len(self.nodes))], check=True, env=clean_environment("/")
            )
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        subprocess.run([*self._tool, "down"], check=True)

    def snapshot(self):
        """Return all that a test may change: the processes, networks, hosts files and nodes."""
        network = "hostname; cat /etc/hosts; ip -br address; ip route; nft list ruleset"
        hosts = ["login", *self.nodes]
        return (
            [self.pids(host, "") for host in hosts],
            [self.run("sh", "-c", network, host=host) for host in hosts],
            (self.state / "slurm.conf").read_text(),
            self.run("sinfo", "-hN", "-o%N %T"),
        )

    def returns_to(self, snapshot):
        """Cancel the jobs that a test has left. Return whether the cluster is then as it was."""
        if not set(snapshot[0][0]) <= set(self.pids("login", "")):
            return False  # The controller has been stopped, and would not answer.
        try:
            self.run("scancel", "--user=root")
            wait_for(lambda: self.snapshot() == snapshot, seconds=2, every=0.2)
        except (AssertionError, subprocess.CalledProcessError):
            return False
        return True

    def on(self, host):
        """The words that run a command on a host."""
        return [*self._tool, "on", host]

    def run(self, *argv, host="login", cwd="/", env=None):
        env = {**clean_environment(cwd), **(env or {})}
        argv = [*self.on(host), *map(str, argv)]
        return subprocess.run(
            argv, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    def pids(self, host, name):
        """Of the processes on a host whose name begins so."""
        listed = subprocess.check_output(["ip", "netns", "pids", f"{self.name}-{host}"], text=True)
        found = []
        for pid in listed.split():
            with contextlib.suppress(OSError):
                found += [int(pid)] * (Path(f"/proc/{pid}/comm").read_text().startswith(name))
        return sorted(found)

    def set_hosts(self, host, change):
        path = self.state / host / "hosts"
        path.write_text(change(path.read_text()))  # in place: it is a bind mount

    def set_link(self, host, state):
        subprocess.run(["ip", "-n", f"{self.name}-switch", "link", "set", host, state], check=True)

    def firewall(self, host, rule):
        chain = f"chain out {{ type filter hook output priority 0; {rule}; }}"
        self.run(
            "nft",
            f"flush ruleset; table inet lab {{ {chain}; }}" if rule else "flush ruleset",
            host=host,
        )


class Batch:
    """A submitted job."""

    def __init__(self, lab, cwd, *arguments, env=None):
        self.lab, self.cwd = lab, cwd
        output = f"--output={cwd}/slurm-%j.out"
        self.id = lab.run("sbatch", "--parsable", output, *arguments, cwd=cwd, env=env)

    @property
    def out(self):
        return "".join(
            path.read_text(errors="replace") for path in sorted(self.cwd.glob("slurm-*.out"))
        )

    def __repr__(self):
        return "\n" + self.out[-6000:]

    def field(self, name):
        words = self.lab.run("scontrol", "show", "job", self.id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    def prints(self, text, times=1):
        wait_for(lambda: self.out.count(text) >= times, lambda: f"for {text!r}{self}", 180)
        return self

    def wait(self):
        def is_over():
            return not self.lab.run("squeue", "-h", "-j", self.id)

        wait_for(is_over, lambda: f"for the job to end{self}", 240, every=0.5)
        return int(self.field("ExitCode").partition(":")[0])

    def ends_with(self, code):
        assert self.wait() == code, f"exit code {self.wait()}{self}"
        assert "internal error" not in self.out, self
        return self
