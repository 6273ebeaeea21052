"""Small changes to a file's or a request's bytes, and the places of a JSON document."""

from hypothesis import strategies as st


def edits(pieces, header_bytes):
    """Each replaces some bytes: in the header, or at a fraction of the length."""
    places = st.integers(0, header_bytes) | st.floats(0, 1)
    new = st.binary(max_size=4) | st.sampled_from(pieces)
    return st.lists(st.tuples(places, st.integers(0, 4), new), max_size=3)


def spoiled(data, edits):
    for place, length, new in edits:
        start = place if isinstance(place, int) else int(place * len(data))
        data = data[:start] + new + data[start + (len(new) if length > 1 else length) :]
    return data


def places_in(value):
    """Each list or dictionary, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])
