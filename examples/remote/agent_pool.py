"""A group of agents on two nodes. With nats-server running:

python agent_pool.py serve east
python agent_pool.py serve west
python agent_pool.py ask "Why is the sky blue?" "Why is grass green?"

The replies are scripted unless `serve` is given --model, whose server is OPENAI_BASE_URL.
"""

import argparse
import asyncio
import os

import uvactor
from uvactor.agents import Agent, Model, Profile
from uvactor.remote import connect
from uvactor_servers.scripted_model import scripted_model

NATS_URL = os.environ.get("NATS_URL", "nats://127.0.0.1:4222")


async def serve_agents(node_name: str, model_name: str | None) -> None:
    def create_reply(request):
        return f"{node_name} received: {request['messages'][-1]['content']}"

    async with uvactor.ActorSystem() as system, scripted_model(system, create_reply) as scripted:
        model = Model(model_name) if model_name else Model("scripted", scripted.url, api_key="")
        async with connect(system, NATS_URL) as cluster:
            agents = system.pool(Agent, Profile(model, instructions="Be brief."), size=4)
            await cluster.export(agents, "agents", message=str, group=True)
            print("exported", flush=True)
            await agents.result()


async def ask_questions(questions: list[str]) -> None:
    async with uvactor.ActorSystem() as system, connect(system, NATS_URL) as cluster:
        agents = cluster.ref("agents", reply=str)
        answers = await asyncio.gather(*(agents.ask(question, timeout=600) for question in questions))
        print(*answers, sep="\n")


parser = argparse.ArgumentParser()
commands = parser.add_subparsers(dest="command", required=True)
serve_parser = commands.add_parser("serve")
serve_parser.add_argument("node")
serve_parser.add_argument("--model")
commands.add_parser("ask").add_argument("questions", nargs="+")
options = parser.parse_args()
uvactor.run(
    serve_agents(options.node, options.model)
    if options.command == "serve"
    else ask_questions(options.questions)
)
