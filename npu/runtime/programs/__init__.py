"""A model's programs: how each is made ready to launch, and the cache of them."""
