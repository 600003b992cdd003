"""The JSON route in FastAPI. Every ASGI server runs this same application."""

from typing import Annotated

from fastapi import FastAPI, Header

from uvactor_bench.reference.garbage_collection import tune_garbage_collector

app = FastAPI()


@app.get("/users/{id}")
async def get_user(id: str, q: str, user_agent: Annotated[str, Header()]) -> dict[str, str]:
    return {"id": id, "q": q, "agent": user_agent}


tune_garbage_collector()
