"""Real `stc` processes, and stock tritonclient to talk to them."""

import os
import pty
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import tritonclient.grpc as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

STC = Path(sys.executable).with_name("stc")
FREE_PORTS = ("--http-port", "0", "--grpc-port", "0", "--metrics-port", "0")


@dataclass(frozen=True)
class Daemon:
    process: subprocess.Popen
    address: str
    http_address: str
    metrics_url: str
    client: triton.InferenceServerClient

    def infer(self, model, feeds, **options):
        result = self.client.infer(model, triton_inputs(feeds), **options)
        return {each.name: result.as_numpy(each.name) for each in result.get_response().outputs}

    def scrape(self):
        return scrape(self.metrics_url)

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.scrape())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


@contextmanager
def serve(*arguments, program=(STC,), **environment):
    """`stc serve` on free ports. It does not wait for the files that a test has just written."""
    cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    command = [*program, "serve", *FREE_PORTS, "--cache-dir", cache.name, "--settle-time=0"]
    command += arguments
    with (
        cache,
        subprocess.Popen(
            command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            metrics_url, http, address = (
                announced(process, x) for x in ("metrics", "HTTP", "gRPC")
            )
            with triton.InferenceServerClient(address) as client:
                yield Daemon(process, address, http, metrics_url, client)
        finally:
            process.kill()


def scrape(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url) as page:
        return page.read().decode()


def announced(process, what):
    for line in process.stdout:
        if line.startswith(what):
            return line.split()[1]
    raise AssertionError(f"stc serve ended with status {process.wait()} before it listened")


def triton_inputs(feeds):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in feeds.items()
    ]


def stc(*arguments, **options):
    return subprocess.run([STC, *arguments], capture_output=True, text=True, timeout=120, **options)


@contextmanager
def at_a_terminal(*arguments, **environment):
    """Gives the process, a function that reads the screen up to some text, and one that types."""
    ours, theirs = pty.openpty()

    def until(text):
        seen = b""
        while text.encode() not in seen:
            seen += os.read(ours, 1)

    environ = os.environ | {"TERM": "xterm"} | environment
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    with subprocess.Popen([STC, *arguments], env=environ, **streams) as process:
        os.close(theirs)
        try:
            yield process, until, lambda text: os.write(ours, text.encode())
        finally:
            process.kill()
            os.close(ours)


def only_error(result):
    """The message of a command that must have failed with one and printed nothing else."""
    assert result.returncode == 1, result.stderr
    assert result.stdout == ""
    assert result.stderr.startswith("error: ")
    assert "Traceback" not in result.stderr
    return result.stderr


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
