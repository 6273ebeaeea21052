"""Cuts each kernel into tiles that fit in an NPC's memories."""
