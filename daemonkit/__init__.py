"""The plumbing that the inference daemon, the controller, the device plugin and the exporter share.

`k8s` is the Kubernetes client, `backoff` spaces retries, `metrics_server` serves Prometheus and
the kubelet's probes at an `address`, `logs` sets the log format, `signals` stops a command, and
`descriptors` loads protobuf schemas. Nothing here imports numpy, ONNX or LLVM, so the device
plugin stays small.
"""
