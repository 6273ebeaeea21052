"""What the inference daemon, the controller, the device plugin and the exporter share."""
