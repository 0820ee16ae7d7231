"""What clients talk to: access control, gRPC and HTTP."""
