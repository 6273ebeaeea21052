"""The controller, which sums the daemons' reports into each NPUModel's status."""
