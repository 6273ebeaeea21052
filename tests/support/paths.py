"""Where the tests find the project's files, and where they keep what they download or build."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
CHART = REPOSITORY / "helm/stream-npu"
EXAMPLES = REPOSITORY / "deploy/examples"

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TEST_CACHE = _USER_CACHE / "stream-npu-tests"
CLUSTER_CACHE = Path(os.environ.get("CLUSTER_CACHE") or _USER_CACHE / "stream-npu-cluster")
