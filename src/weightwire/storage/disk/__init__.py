"""Files on this machine: a `folder` as a place, ways to read a `local` file, and `locks`."""
