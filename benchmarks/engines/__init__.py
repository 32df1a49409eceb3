"""The real engines: a cold start from a peer, and the pause of a live update."""
