"""The Prometheus exporter: the telemetry of a node's cards, and which pods have them.

`command` serves the `collector`, which reads the cards at each scrape and turns them into the
`metrics`. `attribution` polls the kubelet for the pods.
"""
