"""The data of a benchmark run: its stored format and its statistics."""
