"""One module for each kind of policy."""
