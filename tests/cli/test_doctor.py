from types import SimpleNamespace

import pytest

from mink.cli.doctor import describe_extras


@pytest.mark.parametrize(
    ("distribution", "extras"), [("spconv", ["spconv-cpu"]), ("spconv-cu126", ["spconv"]), ("spconv-triton", [])]
)
def test_each_build_of_spconv_is_its_own_extra(monkeypatch, distribution, extras):
    monkeypatch.setattr("importlib.metadata.distributions", lambda: [SimpleNamespace(name=distribution)])
    states = describe_extras()
    assert [extra for extra in ("spconv", "spconv-cpu") if states[extra] == "installed"] == extras
    assert all(f"pip install 'mink-sparse[{extra}]'" in states[extra] for extra in {"spconv", "spconv-cpu"} - {*extras})
