"""What keeps the gRPC port usable under load: `limits` on its `connections`, `requests` and
`calls`, and the `threads` that answer.
"""
