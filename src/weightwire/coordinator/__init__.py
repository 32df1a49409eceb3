"""The directory of versions and holders. It never carries a tensor.

A call comes to the `server` through `rpc`, passes `access`, and is answered by the `directory` from
one of the `stores`. `metrics` and `web` show it to people.
"""
