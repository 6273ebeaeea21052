"""The old name that tests/serving/k8s/test_membership.py still imports."""

from serving.telemetry.redaction import for_status

fit_to_publish = for_status
