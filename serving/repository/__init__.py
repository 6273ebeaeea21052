"""Where models come from: Triton's folder layout, its configuration files, and remote sources."""
