"""Serving NPUModels in Kubernetes.

The `agent` runs in each daemon: it loads the node's NPUModels and publishes an NPUModelReport. The
`controller` aggregates those reports into each NPUModel's status. They share the two resources
(`npu_model` and `report`) and the informer, and never import each other.
"""
