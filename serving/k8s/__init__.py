"""NPUModels: the daemon's side, which loads and reports, and the controller, which sums up."""
