"""Sends a request for a model that this daemon cannot run to a daemon that can."""
