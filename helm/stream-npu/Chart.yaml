apiVersion: v2
name: stream-npu
description: Emulated NPU cards on every node, with a device plugin, an exporter and an inference daemon
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # Admission policies, and the node's name in a pod's token.
