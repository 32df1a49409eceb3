"""What the coordinator serves over HTTP: the live page, metrics, health and readiness."""
