"""What is debugged: a model or a script (`targets`), its `thread`, and each `launch` it makes."""
