"""The skylet's two gRPC services. `make stubs` generates the modules from the .proto files."""
