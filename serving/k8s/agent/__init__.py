"""A daemon's part in a Kubernetes cluster: it loads NPUModels and reports on them."""
