"""Other people's programs, such as helm and grpcurl: finding them and running them."""

import os
import shutil
import subprocess

import pytest

from tests.support.paths import CLUSTER_CACHE

_TIMEOUT_S = 360


class CommandError(Exception):
    pass


def missing(remedy):
    """Skip the test. CI installs everything, so there it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(remedy)


def installed(program, remedy="run deploy/local-cluster/install"):
    """The program's path: the local cluster's copy, or else the one on the PATH."""
    folders = [CLUSTER_CACHE / "conda/bin", CLUSTER_CACHE / "debian/usr/bin", *os.get_exec_path()]
    found = shutil.which(program, path=os.pathsep.join(map(str, folders)))
    return found or missing(f"{program} is missing: {remedy}")


def run(*command, stdin=""):
    """Its standard output."""
    command = [str(word) for word in command]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=_TIMEOUT_S)
    if done.returncode:
        raise CommandError(f"{' '.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout
