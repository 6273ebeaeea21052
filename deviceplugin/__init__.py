"""The Kubernetes device plugin, and the exporter of its cards' metrics. Only commands are public.

`command` reads the flags and the `config`, and `plugin` wires the parts together. `inventory`
keeps a snapshot of the devices and their health, `kubelet` advertises and allocates them, `dra`
does so through Dynamic Resource Allocation, and `node` reports to the API server. `exporter` is a
separate process. `resources` has the resource and label names that they all use, and `options`
the flags that commands share.
"""
