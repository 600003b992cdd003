"""The conversation: its records, the context that is sent to the model, and its file."""
