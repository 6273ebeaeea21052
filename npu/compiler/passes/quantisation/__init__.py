"""`quantise` turns a float model's GEMMs into INT8. `dequantise` expands leftover `Dequantize`s."""
