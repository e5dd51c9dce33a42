import pytest

from paddock.db import engines
from paddock.db.opening import open_database
from paddock.errors import ConfigurationError


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_postgresql_that_is_too_old_is_refused(postgres, tmp_path, monkeypatch):
    monkeypatch.setattr(engines, "_OLDEST_POSTGRESQL", 99)
    with pytest.raises(ConfigurationError, match="Upgrade it to 99 or newer"):
        async with open_database(postgres.new_url(), tmp_path):
            pass
