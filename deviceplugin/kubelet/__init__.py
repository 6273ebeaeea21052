"""The kubelet's device plugin API: registration, and the calls that it makes."""
