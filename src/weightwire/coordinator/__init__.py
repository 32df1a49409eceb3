"""The directory of versions and holders: its rules, its gRPC server and its stores."""
