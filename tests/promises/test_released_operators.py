"""An exported graph names operators and passes their arguments, so each released one keeps its schema."""

import pytest
from released_samples import RELEASED

torch = pytest.importorskip("torch")
pytest.importorskip("fastnorm.torch")


def test_every_released_operator_keeps_its_schema():
    released = (RELEASED / "operators.txt").read_text().splitlines()
    names = [schema.removeprefix("fastnorm::").partition("(")[0] for schema in released]
    assert "linear" in names
    assert [str(getattr(torch.ops.fastnorm, name).default._schema) for name in names] == released
