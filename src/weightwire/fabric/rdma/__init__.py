"""This machine's RDMA ports, and which of them suit each GPU. `nics` makes the choice."""
