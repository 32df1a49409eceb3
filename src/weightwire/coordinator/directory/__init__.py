"""The rules of the directory. `service` has a method for each call, and `checks` its requests.

- Versions: `records`, ordered by the `clock`, and `ranks` that await their `completion`.
- Pulls: `readers` are seated by the `views` of a version, and by holders' `loads`.
- Waits: `followers` say who has yet to read. `watching` wakes a call, and `recovery` delays one.
- `notes` let one client ask the Hub for all.
"""

from weightwire.coordinator.directory.service import Directory

__all__ = ["Directory"]
