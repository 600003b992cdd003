import itertools

import pytest

from tests.runtime.durable.servers import PostgresServer, create_nats_server
from tests.runtime.durable.support import Store

schema_numbers = itertools.count()


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def nats_server():
    with create_nats_server() as server:
        yield server


@pytest.fixture
def sqlite_store(tmp_path):
    return Store(str(tmp_path / "entities.db"))


@pytest.fixture
async def postgres_store(postgres_server, nats_server):
    schema = f"test{next(schema_numbers)}"
    store = Store(f"{postgres_server.url}?search_path={schema}", nats_server.url)
    await store.run_sql(f"CREATE SCHEMA {schema}")
    return store


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, anyio_backend):
    """An empty store of each kind."""
    return request.getfixturevalue(f"{request.param}_store")
