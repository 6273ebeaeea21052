"""The controller, which aggregates the daemons' reports into each NPUModel's status.

`controller` is the reconcile loop. `fleet` works out which nodes should have a daemon, `status`
computes a status from their reports, and `rate_limits` decides when to write or to replace a pod.
`events` tells users of the changes, and `uninstall` writes the last status. Beside that loop,
`token` generates the callers' bearer token and `rollout` is the controller's readiness.
"""
