"""S3, Google Cloud Storage and Azure Blob Storage.

A `place` is a prefix in a `bucket`, whose objects are read as `ranges`. `clouds` finds each one's
endpoint and credential, and `refusals` explains its failures.
"""
