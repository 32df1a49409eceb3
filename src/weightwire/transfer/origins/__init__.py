"""The sources that are not peers, and come after them: storage, the archive, and `outside` systems.

A reader of remote storage asks other readers to be its `helpers`, through their `helper_service`.
"""
