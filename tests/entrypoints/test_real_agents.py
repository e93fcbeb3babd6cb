"""Real agents each make a tool round trip with SmolLM3-3B, which calls of its own accord.

The settings are those in docs/agents.md. Each test runs in a network namespace, so that no agent can call home.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from continuo import AsyncEngine
from support.hosts import on_separate_hosts
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "HuggingFaceTB/SmolLM3-3B"
NODE_MODULES = Path(sys.prefix, "agents/node_modules")  # `make test-slow` installs them
GREEDY = {"temperature": 0, "max_new_tokens": 200}
CODE = "73519"
QUESTION = "What is the door code of room 12? Use the tool."


@pytest.fixture
def model():
    try:
        return snapshot_download(MODEL, local_files_only=True)
    except OSError:
        return snapshot_download(MODEL, ignore_patterns=["onnx/*"])


@contextlib.contextmanager
def base_url(model):
    settings = {"default_chat_template_kwargs": {"enable_thinking": False}, "override_generation_config": GREEDY}
    engine = AsyncEngine(model, served_model_name="smol", quantization="int8", max_model_len=16384, **settings)
    with serving(engine) as url:
        yield f"{url}/v1"
    asyncio.run(engine.close())


def door_code_tool(rooms):
    def get_door_code(room: int) -> str:
        """Returns the door code of a room."""
        rooms.append(room)
        return CODE

    return get_door_code


def events_of(command, folder, **environment):
    """Runs an agent in a folder that has a note, and returns the JSON lines that it prints."""
    (folder / "work").mkdir()
    (folder / "work/note.txt").write_text(f"The door code is {CODE}.\n")
    environment |= {"PATH": os.environ["PATH"], "HOME": str(folder)}
    done = subprocess.run(
        command, cwd=folder / "work", env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@on_separate_hosts
def test_the_openai_agents_sdk(model):
    import agents
    import openai

    agents.set_tracing_disabled(True)
    rooms = []
    with base_url(model) as url:
        served = agents.OpenAIResponsesModel("smol", openai.AsyncOpenAI(base_url=url, api_key="unused"))
        agent = agents.Agent(name="helper", model=served, tools=[agents.function_tool(door_code_tool(rooms))])
        result = agents.Runner.run_sync(agent, QUESTION)
    assert rooms == [12]
    assert CODE in result.final_output


@on_separate_hosts
def test_pydantic_ai(model):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    with base_url(model) as url:
        for model_class in (OpenAIChatModel, OpenAIResponsesModel):
            rooms = []
            served = model_class("smol", provider=OpenAIProvider(base_url=url, api_key="unused"))
            result = Agent(served, tools=[door_code_tool(rooms)]).run_sync(QUESTION)
            assert rooms == [12]
            assert CODE in result.output


@on_separate_hosts
def test_codex(model, tmp_path):
    home = tmp_path / ".codex"
    home.mkdir()
    (home / "brief.md").write_text("You are a coding agent. Use the tools to look at files, and then answer.")
    with base_url(model) as url:
        (home / "config.toml").write_text(f"""
            model = "smol"
            model_provider = "continuo"
            model_context_window = 16384
            model_instructions_file = "brief.md"
            web_search = "disabled"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ apps = false, plugins = false, multi_agent = false, goals = false }}
            skills.bundled.enabled = false

            [model_providers.continuo]
            name = "Continuo"
            base_url = "{url}"
            wire_api = "responses"
            stream_idle_timeout_ms = 1800000
        """)
        task = "Call exec_command with the cmd `cat note.txt`, and then tell me the door code."
        command = [
            NODE_MODULES / ".bin/codex",
            "exec",
            "--json",
            "--skip-git-repo-check",
            "--sandbox",
            "read-only",
            task,
        ]
        events = events_of(command, tmp_path, CODEX_HOME=str(home))
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert any(CODE in item.get("aggregated_output", "") for item in items), events
    assert CODE in items[-1]["text"]


@on_separate_hosts
def test_opencode(model, tmp_path):
    program = min(NODE_MODULES.glob("opencode-*/bin/opencode"), key=lambda path: len(str(path)))
    with base_url(model) as url:
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": url},
            "models": {"smol": {"limit": {"context": 16384, "output": 200}}},
        }
        config = {
            "model": "continuo/smol",
            "provider": {"continuo": provider},
            "share": "disabled",
            "permission": {"*": "deny", "read": "allow"},
            "agent": {"build": {"prompt": "You are a coding agent. Use the tools to look at files, and then answer."}},
        }
        offline = {f"OPENCODE_DISABLE_{name}": "1" for name in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS")}
        task = f"Read {tmp_path}/work/note.txt, and then tell me the door code."
        command = [program, "run", "--format", "json", "--title", "test", task]
        events = events_of(command, tmp_path, OPENCODE_CONFIG_CONTENT=json.dumps(config), **offline)
    assert any(CODE in event["part"]["state"].get("output", "") for event in events if event["type"] == "tool_use"), (
        events
    )
    assert CODE in [event["part"]["text"] for event in events if event["type"] == "text"][-1]
