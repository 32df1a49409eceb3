"""The wire: the `.proto` files, proofs of the token, and the coordinator's client."""
