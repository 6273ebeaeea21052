"""The old name that telemetry/metrics_port.py still imports."""

from serving.dataplane.local import LocalServer

Core = LocalServer
