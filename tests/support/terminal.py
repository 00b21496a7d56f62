"""An interactive shell on a real terminal."""

import contextlib
import os
import pty
import select
import signal
import uuid

from support.harness import clean_environment, marked, wait_for


class Terminal:
    def __init__(self, cwd):
        self.mark, self.seen, self.read_to = uuid.uuid4().hex, "", 0
        env = {**clean_environment(cwd), "TEST_JOB": self.mark, "PS1": "ready> ", "TERM": "xterm"}
        self.shell, self.fd = pty.fork()
        if not self.shell:
            os.chdir(cwd)
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe("bash", ["bash", "--norc", "--noediting", "-i"], env)

    def type(self, text):
        os.write(self.fd, text.encode())
        return self

    def shows(self, text):
        def has_come():
            while select.select([self.fd], [], [], 0)[0]:
                self.seen += os.read(self.fd, 65536).decode(errors="replace")
            return text in self.seen[self.read_to :]

        wait_for(has_come, lambda: f"for {text!r} in\n{self.seen}", 60)
        self.read_to = self.seen.index(text, self.read_to) + len(text)
        return self

    def until_ctrl_c_is_taken(self):
        """The kernel merges a second SIGINT with one that is still pending."""

        def is_pending(pid):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
                mask = next(line.split()[1] for line in status if line.startswith("ShdPnd:"))
                return int(mask, 16) >> (signal.SIGINT - 1) & 1

        wait_for(lambda: not any(map(is_pending, marked(self.mark))), "for SIGINT to be taken", 60)
        return self

    def exit_code_is(self, code):
        self.shows("ready> ").type("echo code=$?.\n").shows(f"code={code}.")

    def close(self):
        """Gives the processes that were left, the shell apart."""
        left = set(marked(self.mark))
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        os.waitpid(self.shell, 0)
        os.close(self.fd)
        return left - {self.shell}
