"""The Kubernetes device plugin."""
