"""HTTP as the Hub and the object stores need it: a `client`, and the `proxies` that it obeys."""
