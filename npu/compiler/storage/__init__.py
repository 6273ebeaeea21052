"""How a graph and its custom kernels are stored in a .stcm file, checked and migrated."""
