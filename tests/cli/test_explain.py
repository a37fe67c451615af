"""`python -m fuser explain`, as a user runs it. The page itself is tested in tests/explorer."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from fuser.cli import main

COMPILES = "import fuser, numpy\nfuser.jit(lambda x: x.exp())(numpy.ones(3))\n"


@pytest.fixture(autouse=True)
def in_an_empty_directory_without_dot(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))


def explain(source, *options):
    Path("script.py").write_text(source)
    return main(["explain", *options, "script.py"])


def page():
    return Path("script.fuser.html").read_text(encoding="utf-8")


def test_the_script_runs_as_python_would_run_it():
    Path("sub").mkdir()
    Path("sub/neighbour.py").write_text(COMPILES)
    Path("sub/script.py").write_text(
        "import os, sys, neighbour\n"
        "print(__name__, __file__, sys.argv, sys.path[0])\n"
        "print(vars(sys.modules['__main__']) is globals())\n"
        "os.chdir('sub')\n"
    )
    words = ["sub/script.py", "--", "-o", "theirs", "-h"]
    plain = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    command = [sys.executable, "-m", "fuser", "explain", "--cuda", "-o", "ours.html", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    assert done.stdout == plain.stdout
    assert "`dot` is not on the PATH" in done.stderr
    assert done.stderr.endswith("fuser: wrote ours.html, on 1 fusion and 1 kernel\n")
    assert "__global__" in Path("ours.html").read_text(encoding="utf-8")
    assert sorted(x.name for x in Path().iterdir()) == ["ours.html", "sub"]


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("1 / 0", 1, "The script failed with ZeroDivisionError."),
        ("raise SystemExit(3)", 3, "The script exited with status 3."),
        ("raise SystemExit('no luck')", 1, "no luck"),
        ("raise KeyboardInterrupt", 130, "The script was interrupted."),
        ("raise SystemExit", 0, "1 fusion and 1 kernel"),
    ],
)
def test_however_it_ends_the_page_has_what_it_compiled(ending, status, words, capsys):
    before = sys.argv[:], sys.path[:]
    assert explain(COMPILES + ending) == status
    printed = capsys.readouterr().err
    assert words in printed and "explain.py" not in printed
    assert words in page() and "exp(T0)" in page()
    assert (sys.argv, sys.path) == before


def test_a_syntax_error_is_shown_as_python_shows_it(capsys):
    assert explain("def f(:") == 1
    assert capsys.readouterr().err.startswith(f'  File "{Path.cwd() / "script.py"}", line 1')


def test_a_script_that_compiles_nothing_replaces_a_stale_page(capsys):
    Path("script.fuser.html").write_text("stale")
    assert explain("import fuser") == 0
    assert "script.py compiled no fusion" in capsys.readouterr().err
    assert "No fusion was compiled" in page()


def test_torch_compile_is_seen_forward_and_backward():
    pytest.importorskip("torch")
    source = (
        "import torch\n"
        "from fuser.pytorch.backend import backend\n"
        "def wave(x):\n"
        "    return (x.sin() * 0.1875).cos()\n"
        "y = torch.compile(wave, backend=backend)(torch.ones(11, requires_grad=True))\n"
        "y.backward(torch.ones(11))\n"
    )
    assert explain(source) == 0
    assert page().count(">torch.compile<") == 2
    assert "script.py:6" in page()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["."], ". is not a file"),
        (["-o", "script.py", "script.py"], "is the script itself"),
        (["-o", ".", "script.py"], "is not a regular file"),
        (["-o", "missing/page.html", "script.py"], "missing is no directory"),
    ],
)
def test_a_bad_path_is_one_line_before_anything_runs(arguments, words, capsys):
    Path("script.py").write_text("open('ran', 'w').close()")
    assert main(["explain", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert [x.name for x in Path().iterdir()] == ["script.py"]


def test_an_option_after_the_script_earns_a_hint(capsys):
    Path("script.py").write_text("")
    assert main(["explain", "script.py", "-o", "page.html"]) == 0
    assert "put those for explain before it" in capsys.readouterr().err


def test_a_full_disk_leaves_the_old_page(monkeypatch, capsys):
    def write_half(self, text, **options):
        self.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("script.py").write_text("")
    Path("script.fuser.html").write_text("old")
    monkeypatch.setattr(Path, "write_text", write_half)
    assert main(["explain", "script.py"]) == 1
    assert "cannot write script.fuser.html: No space left" in capsys.readouterr().err
    assert page() == "old" and len(list(Path().iterdir())) == 2
