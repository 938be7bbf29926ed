"""A headless Chromium, driven through its DevTools pipe. It can reach no host."""

import json
import os
import select
import shutil
import signal
import subprocess
from contextlib import contextmanager

NAMES = "chromium", "chromium-headless-shell", "chromium-browser", "google-chrome"
PROGRAM = next(filter(None, map(shutil.which, NAMES)), None)
FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
PATIENCE = 120  # seconds
COMPLAINTS = "Log.entryAdded", "Runtime.exceptionThrown", "Page.javascriptDialogOpening"


class Tab:
    def __init__(self, process):
        self.process, self.buffer, self.events, self.session = process, b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (reply := self._read()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def _read(self):
        while b"\0" not in self.buffer:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], (
                "the browser is silent"
            )
            self.buffer += (more := self.process.stdout.read(1 << 20))
            assert more, "the browser has ended"
        text, self.buffer = self.buffer.split(b"\0", 1)
        self.events.append(json.loads(text))
        return self.events[-1]

    def _all(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def load(self, file, width, height=900):
        """Show a file. Returns what it complained of, and what else it asked for."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.events.clear()
        self.call("Page.navigate", url=file.as_uri())
        while not self._all("Page.loadEventFired") or self.value("location.protocol") != "file:":
            self._read()
        urls = [own["request"]["url"] for own in self._all("Network.requestWillBeSent")]
        assert urls[0] == file.as_uri()
        return self._all(*COMPLAINTS), [url for url in urls[1:] if not url.startswith("data:")]

    def value(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")


@contextmanager
def tab(profile):
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # The pipe is descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", PROGRAM, *flags]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            yield Tab(process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
