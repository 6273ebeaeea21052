"""The devices that the plugin offers, their health, and which to prefer."""
