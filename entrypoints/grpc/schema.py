"""The messages and services of continuo.proto, compiled on import so that they fit the installed protobuf."""

import os

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children are fresh interpreters; it would only log warnings

import grpc

messages, services = grpc.protos_and_services("continuo/entrypoints/grpc/continuo.proto")
