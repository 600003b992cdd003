"""One serving process: its configuration, environment, application, signals and main loop."""
