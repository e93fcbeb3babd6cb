"""The models that one server hosts, and the work that spans several of them. HTTP and gRPC share it."""
