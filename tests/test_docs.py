import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_readmes_python_example_runs(tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"MB in .* from \S+ at 127\.0\.0\.1:\d+ \(local, ", result.stdout)


def test_the_tables_of_settings_and_aliases_are_current(tmp_path):
    pages = [ROOT / "docs/settings.md", ROOT / "docs/migrating.md"]
    copies = [Path(shutil.copy(page, tmp_path)) for page in pages]
    subprocess.run([sys.executable, ROOT / "scripts/settings_table.py", *copies], check=True)
    for page, copy in zip(pages, copies, strict=True):
        assert copy.read_text() == page.read_text(), "run `make`"


def _anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_within_the_manual_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]:
        for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in _anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
