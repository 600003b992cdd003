"""How values become bytes and back: state, method signatures, events and exceptions. Nothing is pickled."""
