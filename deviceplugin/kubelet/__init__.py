"""The kubelet's device plugin API.

`service` answers the kubelet's calls, `registration` keeps it registered across kubelet restarts,
and `probe` checks it from another process. `protocol` has the messages and `sockets` the paths.
`podresources` is a client of the kubelet's other API, which says which pods have the devices.
"""
