"""The reader's side.

`feeds` keeps a pull's picks, the `dialer` opens each as a `peer_source`, and `sources` sees that
enough are open in time. The `lanes` carry pieces from any `source` into a `fill`.
"""
