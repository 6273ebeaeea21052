"""What the plugin tells the API server about its node: labels and Events."""
