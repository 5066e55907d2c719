"""Jobs of several steps, on small working apps."""
