"""The archive: versions that outlive their holders. `docs/archive.md` has its format.

A version is a `records.Commit` that lists a `Part` for each rank. A part's `index` says where its
blocks lie: in a safetensors file, or in a delta and the `chain` of parts before it. `writing` and
`committing` add a version, and `upkeep` checks and removes them.
"""
