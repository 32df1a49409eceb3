from weightwire.integrations import modelexpress as mx


def as_replica(holding, identity, **options):
    """For stock readers that have just the holding's tensors."""
    return mx.offer(holding, identity, model=holding.tensors, **options)
