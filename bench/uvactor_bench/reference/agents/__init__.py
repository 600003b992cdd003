"""The overhead of an agent library, compared with pydantic-ai, the OpenAI Agents SDK and a bare client.

The model is the scripted server in another process, so no metric includes inference. Every implementation
runs on uvloop and aiohttp, with one `async def` tool, unstreamed replies and no tracing.
"""

from uvactor_bench.suite import Implementation, Metric, Suite, Workload, create_python_builder

__all__ = ["SUITE"]

_CPU = Metric("cpu_per_step", "µs", higher_is_better=False)
_WORKLOADS = [
    Workload("steps", "Sequential conversations of three steps", [_CPU], estimated_seconds=2.7),
    Workload(
        "concurrent",
        "1000 concurrent agents, three steps of 200 ms each",
        [Metric("time", "s", higher_is_better=False), Metric("peak_memory", "MB", higher_is_better=False)],
        estimated_seconds=10,
        max_rounds=3,
    ),
    Workload(
        "long", "One conversation of 100 steps, with 1 kB from each tool call", [_CPU], estimated_seconds=3
    ),
]


def _create_implementation(name: str, module: str, *packages: str) -> Implementation:
    builder = create_python_builder(f"{__name__}.{module}", "aiohttp", *packages)
    return Implementation(name, [workload.name for workload in _WORKLOADS], builder, ["concurrent", "long"])


SUITE = Suite(
    "agents",
    "LLM agents on a scripted model server",
    _WORKLOADS,
    [
        _create_implementation("uvactor", "with_uvactor", "pydantic", "python-dotenv"),
        _create_implementation("pydantic-ai", "with_pydantic_ai", "openai", "pydantic-ai-slim"),
        _create_implementation("openai-agents", "with_openai_agents", "openai", "openai-agents"),
        _create_implementation("openai", "with_openai", "openai"),
    ],
)
