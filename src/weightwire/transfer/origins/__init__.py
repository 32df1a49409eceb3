"""The sources that are not peers, and come after them: storage, the archive, and `outside` systems.

`last_resorts` has them all for one pull. A reader of remote storage asks other readers to be its
`helpers`, through their `helper_service`.
"""
