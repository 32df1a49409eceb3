"""What holders and bursts of readers cost one coordinator, on each store."""
