"""Where this process is, what hardware it has, and which sources and transports suit it best."""
