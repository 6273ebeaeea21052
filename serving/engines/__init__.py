"""Queues requests, batches them, and shares the NPC clusters between models."""
