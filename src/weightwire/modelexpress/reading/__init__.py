"""Stock trainers and replicas as the outside sources of an ordinary pull."""
