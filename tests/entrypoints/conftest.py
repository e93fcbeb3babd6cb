import asyncio

import httpx
import pytest

from continuo import AsyncEngine
from support.engines import assert_drained
from support.servers import serving
from support.templates import family_checkpoint


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A random model called "agent", whose template knows tools and reasoning. Yields its engine and its URL."""
    folder = family_checkpoint(tmp_path_factory.mktemp("agent"), "hermes")
    engine = AsyncEngine(folder, served_model_name="agent", response_store_bytes=50_000)
    with serving(engine) as url:
        yield engine, url
    asyncio.run(engine.close())


@pytest.fixture
def agent(agent_server):
    with httpx.Client(base_url=agent_server[1], timeout=60) as http:
        yield http
    assert_drained(agent_server[0])
