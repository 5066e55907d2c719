"""The built-in orbitals. `tercel.guards` exports them."""
