"""The holder's side.

The `server` accepts a connection, `admission` checks it, and a `session` answers its requests from
an `offer`. While a pull is still filling that offer, its `relay` says which blocks are verified.
"""
