"""Jobs of ten times the usual size, each against a tenth of itself."""
