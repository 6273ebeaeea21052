"""The models that are served: loading, compiling, and keeping them as they are asked for."""
