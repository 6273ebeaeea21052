import json
import re
import subprocess
import sys

SCRIPT = """
import logging
from daemonkit.logs import log_as_json

log_as_json("info")
logging.getLogger("a.b").info("two\\n%s", "lines")
logging.debug("hidden")
try:
    1 / 0
except ZeroDivisionError:
    logging.exception("failed")
"""


def test_each_entry_is_one_line_of_json_with_the_documented_keys():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    info, error = map(json.loads, result.stderr.splitlines())
    assert re.fullmatch(r"[-\d]{10}T[:\d]{8}\.\d{3}\+00:00", info.pop("time"))
    assert info == {"level": "info", "logger": "a.b", "message": "two\nlines"}
    assert list(error) == ["time", "level", "logger", "message", "traceback"]
    assert error["traceback"].endswith("ZeroDivisionError: division by zero")
