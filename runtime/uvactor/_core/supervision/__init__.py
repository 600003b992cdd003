"""How actors start, fail, restart and terminate, and the tree of scopes that owns them."""
