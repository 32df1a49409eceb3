"""Each benchmark's place in the page, between two marker lines."""

import re


class Unfit(Exception):
    pass


def _markers(name):
    return f"<!-- `make performance` writes {name} from here -->\n", "<!-- to here -->\n"


def place_of(page, name):
    """Where the text between its markers starts and ends."""
    begin, end = _markers(name)
    if page.count(begin) != 1:
        raise Unfit(f"The page must have the line {begin.strip()!r} once")
    start = page.index(begin) + len(begin)
    # If its own end was lost, the next one's would take all the prose between them.
    if not page.startswith(end, stop := page.find("<!--", start)) or stop < 0:
        raise Unfit(f"In the page, {end.strip()!r} must be the next comment after {name}'s")
    return start, stop


def spliced(page, name, output, footnote):
    start, stop = place_of(page, name)
    if not re.search(r"^\|[-| ]+\|\n\|", output, re.MULTILINE):
        raise Unfit("It printed no table")
    if "<!--" in output:
        raise Unfit("It printed a comment, which would pass for a marker")
    tidy = re.sub(r"\n{3,}", "\n\n", output.strip("\n"))
    return f"{page[:start]}\n{tidy}\n\n<sub>{footnote}</sub>\n\n{page[stop:]}"
