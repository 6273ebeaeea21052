"""Models whose runs take several clusters, each made of models that take one."""
