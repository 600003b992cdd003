"""HTTP/1.0 and HTTP/1.1: bytes -> parser -> protocol -> stream -> application -> stream -> encoder -> bytes."""
