"""The model of the examples: a script by default, or a real model if --model is given."""

import argparse
import sys
from contextlib import asynccontextmanager

from uvactor.agents import Model
from uvactor_servers.scripted_model import scripted_model


@asynccontextmanager
async def open_demo_model(system, script):
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", help="use this real model instead of the script")
    parser.add_argument("--base-url", help="its server (default: OPENAI_BASE_URL)")
    options = parser.parse_args()
    if options.model:
        yield Model(options.model, options.base_url)
        return
    print("The model's replies are scripted. For a real one, pass --model and --base-url.", file=sys.stderr)
    async with scripted_model(system, script) as server:
        yield Model("scripted", server.url, api_key="")
