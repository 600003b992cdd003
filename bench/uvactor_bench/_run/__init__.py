"""Plans and executes a benchmark run: scenarios, server commands and rounds."""
