"""How messages reach actors, and how callers wait for the outcome."""
