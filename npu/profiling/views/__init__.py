"""The views of a record: JSON `figures`, text `tables`, a Perfetto `trace` and an HTML `report`."""
