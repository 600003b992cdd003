"""Tool definitions, approval, and the built-in tools."""
