"""The programs under test: uvactor's, and their peers in Go, JavaScript, Erlang and Python."""
