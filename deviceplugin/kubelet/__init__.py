"""The kubelet's device plugin API.

`service` answers the kubelet's calls, `registration` keeps it registered across kubelet restarts,
and `probe` checks it from another process. `protocol` has the messages and `sockets` the paths.
"""
