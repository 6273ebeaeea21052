"""Runs a loaded model on one NPC cluster."""
