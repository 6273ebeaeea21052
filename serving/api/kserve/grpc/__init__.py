"""The Open Inference Protocol on gRPC: its messages, the daemon's service and a client."""
