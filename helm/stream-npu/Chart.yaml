apiVersion: v2
name: stream-npu
description: Emulated NPU cards on every node, with a device plugin, an exporter and an inference daemon
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # gRPC probes
