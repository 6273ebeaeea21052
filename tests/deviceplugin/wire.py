"""Protobuf's wire format, written by hand so that it shares no descriptor with the plugin."""


def field(number, *parts):
    """A string or a message of under 128 bytes."""
    payload = b"".join(parts)
    return bytes([number << 3 | 2, len(payload)]) + payload
