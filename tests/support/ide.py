"""A client of the Debug Adapter Protocol that does what VS Code does at F5, with one breakpoint."""

import itertools
import json
import socket
import threading


class Ide:
    """Waits for debugpy to connect, follows every child, and continues from each breakpoint."""

    def __init__(self, file, line):
        self.breakpoints = {"source": {"path": str(file)}, "breakpoints": [{"line": line}]}
        self.stopped_pids = set()
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.debugpy_options = ["-Xfrozen_modules=off", "-m", "debugpy", "--wait-for-client"]
        self.debugpy_options += ["--listen", f"127.0.0.1:{self.port}"]
        self._is_closed = threading.Event()

    def __enter__(self):
        self._attach({"connect": {"host": "127.0.0.1", "port": self.port}, "subProcess": True})
        return self

    def __exit__(self, *_):
        self._is_closed.set()

    def _attach(self, config):
        threading.Thread(target=self._session, args=[config], daemon=True).start()

    def _session(self, config):
        while not self._is_closed.wait(0.1):
            try:
                connection = socket.create_connection(("127.0.0.1", config["connect"]["port"]))
            except OSError:
                continue
            with connection, connection.makefile("rwb") as stream:
                self._converse(stream, config)
            return

    def _converse(self, stream, config):
        numbers = itertools.count(1)

        def send(command, arguments):
            request = {"type": "request", "command": command, "arguments": arguments}
            body = json.dumps({"seq": next(numbers), **request}).encode()
            stream.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            stream.flush()

        send("initialize", {"adapterID": "python", "clientID": "vscode", "pathFormat": "path"})
        send("attach", config)
        while header := stream.readline():
            stream.readline()
            message = json.loads(stream.read(int(header.split()[1])))
            event = message.get("event")
            if event == "initialized":
                send("setBreakpoints", self.breakpoints)
                send("configurationDone", {})
            elif event == "debugpyAttach":
                self._attach(message["body"])
            elif event == "stopped":
                self.stopped_pids.add(config.get("subProcessId"))
                send("continue", {"threadId": message["body"]["threadId"]})
            elif event == "terminated":
                send("disconnect", {})
                return
