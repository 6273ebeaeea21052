"""The inference daemon and its client."""
