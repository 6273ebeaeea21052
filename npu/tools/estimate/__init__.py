"""`stc estimate`: what a model would do on the card, by the timing model. Nothing is run."""
