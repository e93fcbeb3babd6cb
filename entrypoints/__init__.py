"""The ways in for users: the Python API, the command line, and the HTTP and gRPC servers."""
