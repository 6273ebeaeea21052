"""Headless Chromium with a real mouse and keyboard, through the DevTools protocol on a pipe."""

import json
import os
import subprocess
from contextlib import contextmanager
from itertools import count

from tests.support.commands import installed

_QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowLeft": 37, "ArrowRight": 39}


@contextmanager
def chromium(folder, *flags):
    """A `Page`. The browser keeps its files in `folder`."""
    command = [installed("chromium", "install it"), *flags, *(f"--disable-{x}" for x in _QUIET)]
    command += ["--headless", "--no-first-run", "--remote-debugging-pipe"]
    command += [f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # Chromium reads commands from descriptor 3, and answers on 4.
    shell = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    with subprocess.Popen(shell, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()


class Page:
    """`errors` has the page's exceptions, and whatever its content security policy refused."""

    def __init__(self, process):
        self.errors = []
        self._process, self._numbers, self._unread = process, count(), b""
        self._session, self._is_loaded = {}, False
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **parameters):
        request = {"id": next(self._numbers), "method": method, "params": parameters}
        self._process.stdin.write(json.dumps(request | self._session).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        data, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(data)
        self._is_loaded |= message.get("method") == "Page.loadEventFired"
        if message.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded"):
            self.errors.append(message["params"])
        return message

    def _load(self, method, **parameters):
        self._is_loaded = False
        self.call(method, **parameters)
        while not self._is_loaded:
            self._receive()
        self.settle()

    def open(self, url):
        self._load("Page.navigate", url=url)

    def back(self):
        history = self.call("Page.getNavigationHistory")
        entry = history["entries"][history["currentIndex"] - 1]
        self._load("Page.navigateToHistoryEntry", entryId=entry["id"])

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def evaluate(self, script):
        """The value of a script's last statement, once any promise has settled."""
        options = {"returnByValue": True, "awaitPromise": True}
        answer = self.call("Runtime.evaluate", expression=f"{{{script}}}", **options)
        assert "exceptionDetails" not in answer, answer["result"]
        return answer["result"].get("value")

    def settle(self):
        """Wait until the page has drawn a frame."""
        self.evaluate("new Promise((r) => requestAnimationFrame(() => setTimeout(r)))")

    def point(self, x, y):
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)

    def click(self, element):
        """Click the middle of what this expression gives. Whatever lies on top gets the click."""
        x, y = self.evaluate(
            f"const e = {element}; e.scrollIntoView({{block: 'center'}});"
            "const box = e.getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2]"
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def press(self, *keys):
        for key in keys:
            text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
            which = {"key": key, "windowsVirtualKeyCode": _KEY_CODES.get(key, 0)}
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **which)
            self.call("Input.dispatchKeyEvent", type="keyUp", **which)
