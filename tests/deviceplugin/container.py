"""Running a command with what Allocate gave it, as a container runtime would."""

import shlex
import subprocess

import pytest

_UNSHARE = ["unshare", "--map-root-user", "--mount"]


def run_in_container(allocation, root, command):
    """Apply the mounts below `root`, in a mount namespace of its own, and run the command."""
    if subprocess.run(["env", *_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    steps = []
    for mount in allocation.mounts:
        target = f"{root}{mount.container_path}"
        mode = "ro" if mount.read_only else "rw"
        steps += [["mkdir", "-p", target], ["mount", "--bind", "-o", mode, mount.host_path, target]]
    state_dir = f"STC_STATE_DIR={root}{allocation.envs['STC_STATE_DIR']}"
    steps.append(["env", "-i", state_dir, *map(str, command)])
    script = " && ".join(map(shlex.join, steps))
    return subprocess.run([*_UNSHARE, "sh", "-c", script], capture_output=True, text=True)
