"""`weightwire demo`: `run` tells the story, ending with a `swarm`, and `replicas` act it out."""
