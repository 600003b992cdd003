"""How actors run: the run queue, cells, handler tasks and timers."""
