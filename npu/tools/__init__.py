"""The `stc` command."""
