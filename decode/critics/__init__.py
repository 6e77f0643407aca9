"""One module for each kind of critic."""
