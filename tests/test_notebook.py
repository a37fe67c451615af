"""What a notebook shows, through IPython's `_repr_mimebundle_`."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import fuser
from fuser import drawing

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

X = np.ones((4, 8), np.float32)


@pytest.fixture(scope="module")
def things():
    """Each with something that its picture says, and something that its text does."""
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor([4, 8], True)
        halves = [fd.ops.slice(x, [0, start], [4, start + 4]) for start in (4, 0)]
        fd.add_output(x + fd.ops.cat(halves, 1))
    model, theirs = fd.id_model([X]), fuser.idm.IdModel(fd.fusion)
    return {
        "definition": (fd, "= cat", "fd.ops.cat"),
        "fusion": (fd.bind([X]), "= cat", "= cat("),
        "graph": (model.exact, "resize cycle", "resize(-4, 0)"),
        "model": (model, "almost_exact graph", "almost_exact graph"),
        "scheduled": (fd.id_model([X], scheduled=True), "the ID that won", "loop graph"),
        "idm model": (theirs, "resize cycle", "exact graph"),
        "idm graph": (theirs.maybe_build_graph("exact"), "resize cycle", "resize(-4, 0)"),
        "streams": (
            fd.compile([X], "sim").stream_plan,
            "stream 0",
            "stream 0: fused_slice_cat_add",
        ),
    }


def bundle_of(thing):
    return thing._repr_mimebundle_(include=None, exclude=None)


@needs_graphviz
def test_graphs_draw_themselves(things):
    for name, (thing, drawn, written) in things.items():
        bundle = bundle_of(thing)
        picture = ElementTree.fromstring(bundle.get("image/svg+xml") or bundle["text/html"])
        assert any(drawn in x.text for x in picture.findall(".//{*}text")), name
        assert written in bundle["text/plain"], name


def test_without_dot_they_are_text(things, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, (thing, _, written) in things.items():
        bundle = bundle_of(thing)
        assert list(bundle) == ["text/plain"], name
        assert written in bundle["text/plain"] and "Graphviz" in bundle["text/plain"], name


def test_a_graph_too_large_to_read_is_text(things, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_NODES", 3)
    assert "at most 3 are drawn" in bundle_of(things["graph"][0])["text/plain"]


@pytest.mark.parametrize(
    ("program", "reason"),
    [("echo broken >&2; exit 1", "failed: broken"), ("exec sleep 60", "did not finish")],
)
def test_a_dot_that_fails_or_hangs_is_given_up(program, reason, monkeypatch, tmp_path):
    (tmp_path / "dot").write_text(f"#!/bin/sh\n{program}\n")
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(drawing.NotDrawn, match=reason):
        drawing.to_svg("digraph {}", 0.1 if "sleep" in program else 60)
