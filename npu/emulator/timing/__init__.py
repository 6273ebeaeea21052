"""The timing model: how long the card would take. No figure here is measured."""
