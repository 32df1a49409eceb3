"""The Hugging Face Hub as a `place`.

An `address` names a model. Its commit and files come from the `api`, from the `notes` that the
fleet shares, or from the Hub's own `cache`, and are compared with its `hashes`.
"""
