"""`App`: routes, requests and responses on top of `HttpStream`."""
