"""A store that several coordinators share with no leader, on Redis or on Kubernetes.

- Each coordinator follows every change, in the server's order, and reads only from that *mirror*.
- A write is one conditional request. It returns once every coordinator's mirror has it.
- Each coordinator keeps rewriting one object, its *pulse*, which carries its renewals, its loose
  keys, and how far its mirror has come. So heartbeats cost no requests of their own.
- A key expires where a mirror has heard of no renewal for its TTL, and that one deletes it.
"""
