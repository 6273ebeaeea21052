"""KServe's Open Inference Protocol, with Triton's extensions."""
