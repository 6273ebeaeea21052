"""The driver for Dynamic Resource Allocation (DRA), which owns the cards with `mode: dra`.

`driver` wires two halves together. Towards the scheduler, `offers` decides which devices may be
claimed, `slices` writes them as ResourceSlices, and `publisher` keeps those in the API server.
Towards the kubelet, `server` keeps a socket on which `service` answers, in the messages of
`protocol`. `allocations` reads a claim from the API server, `claims` records those that are
prepared, and `cdi` describes them to the container runtime. `probe` checks the socket from another
process.
"""
