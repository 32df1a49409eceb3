"""The command that regenerates the page, on small programs that stand in for the benchmarks."""

import pytest

from benchmarks.performance import __main__ as command
from benchmarks.performance.catalog import BENCHMARKS, Benchmark
from benchmarks.performance.splice import Unfit, place_of, spliced
from benchmarks.rows import LEAST, MARKDOWN, MOST, judged

TABLE = "| a |\n|---|\n| \\1 **2, missed** |"
PROGRAMS = {
    "fails": f"print({TABLE!r}); raise SystemExit(3)",
    "hangs": "import time; time.sleep(600)",
    "mute": "print('no table')",
    "works": f"import sys; open(sys.argv[-1], 'w').write('<svg/>'); print({TABLE!r})",
}


def place(name, text="old\n"):
    return f"<!-- `make performance` writes {name} from here -->\n{text}<!-- to here -->\n"


def test_only_the_text_between_the_markers_changes():
    page = f"before\n{place('a')}between\n{place('ab')}after\n"
    once = spliced(page, "a", f"\n{TABLE}\n\n\n\n- note\n", "machine")
    written = place("a", f"\n{TABLE}\n\n- note\n\n<sub>machine</sub>\n\n")
    assert once == f"before\n{written}between\n{place('ab')}after\n"
    assert spliced(once, "a", f"{TABLE}\n\n- note", "machine") == once


@pytest.mark.parametrize(
    ("page", "output"),
    [
        (place("b"), TABLE),
        (place("a") * 2, TABLE),
        (place("a").removesuffix("<!-- to here -->\n"), TABLE),
        (place("a").replace("<!-- to here -->", "prose") + place("b"), TABLE),
        (place("a"), "| a |\n|---|\n"),
        (place("a"), f"{TABLE}\n<!-- to here -->\n"),
    ],
)
def test_what_would_spoil_the_page_is_refused(page, output):
    with pytest.raises(Unfit):
        spliced(page, "a", output, "machine")


def test_a_failure_keeps_its_old_table_and_the_others_go_on(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "benchmarks").mkdir()
    (folder / "__init__.py").touch()
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(program)
    (page := tmp_path / "page.md").write_text("".join(map(place, PROGRAMS)))
    catalog = {
        name: Benchmark(name, "", "", 0.001 if name == "hangs" else 1, True, f"{name}.svg")
        for name in PROGRAMS
    }
    monkeypatch.setattr(command, "BENCHMARKS", catalog)
    monkeypatch.setattr(command, "ROOT", tmp_path)

    assert command.main(["--page", str(page)]) == 1
    text = page.read_text()
    assert text.startswith(place("fails") + place("hangs") + place("mute"))
    assert TABLE in text[slice(*place_of(text, "works"))]
    assert "`python -m benchmarks.works`, on " in text
    assert [path.name for path in tmp_path.glob("*.svg")] == ["works.svg"]
    summary = capsys.readouterr().out.partition("== In all\n")[2].splitlines()
    causes = ["status 3", "was stopped", "no table", "1 missed", "**2, missed**"]
    assert all(cause in line for cause, line in zip(causes, summary, strict=True))


@pytest.mark.parametrize("arguments", [["nonesuch"], ["--tiny", "tls"], ["--page", "/no/such"]])
def test_wrong_arguments_run_nothing(arguments):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)


def test_the_page_has_a_place_for_each_benchmark_and_for_no_other():
    page = command.PAGE.read_text()
    assert len({place_of(page, name) for name in BENCHMARKS}) == page.count("<!-- to here -->")


def test_misses_are_marked(capsys):
    assert [judged(1.2, MOST, 1.2), judged(1.2, LEAST, 1.2), judged(9)] == ["1.20", "1.20", "9.00"]
    assert [judged(2, MOST, 1), judged(1, LEAST, 2)] == ["**2.00, missed**", "**1.00, missed**"]
    MARKDOWN.table(
        [
            ["PATH", "GB/s", "RATIO", "TARGET", ""],
            ["a*", "1", "0.5", "2", "MISSED"],
            ["b", "3", "", "2", "MISSED"],
            ["c", "1", "4", "2", "met"],
        ]
    )
    MARKDOWN.line("  idle: 2% (target: under 1%, MISSED)")
    assert capsys.readouterr().out.strip().splitlines() == [
        "| Path | GB/s | Ratio | Target |",
        "|---|---|---|---|",
        r"| a\* | 1 | **0.5, missed** | 2 |",
        "| b | **3, missed** |  | 2 |",
        "| c | 1 | 4 | 2 |",
        "",
        "  - idle: 2% (target: under 1%, **missed**)",
    ]
