"""A small FastAPI app that knows nothing of aiocpu. test_fastapi.py converts its text."""

import asyncio
import contextlib
import contextvars
import hashlib
import os
import sqlite3
import threading
from typing import Annotated

import numpy as np
from fastapi import BackgroundTasks, Depends, FastAPI, Header, HTTPException

user = contextvars.ContextVar("user")
audit = []


def load_weights():
    return np.arange(128 * 128.0).reshape(128, 128) % 7


# On import, so under gunicorn's --preload it comes before the fork.
WEIGHTS = asyncio.run(asyncio.to_thread(load_weights)) if "SHOP_PRELOAD" in os.environ else None


def open_database():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.executescript(
        "create table prices(name, cents); insert into prices values('tea', 350)"
    )
    return database


@contextlib.asynccontextmanager
async def lifespan(app):
    app.state.weights = await asyncio.to_thread(load_weights) if WEIGHTS is None else WEIGHTS
    app.state.database, app.state.lock = await asyncio.to_thread(open_database), threading.Lock()
    yield
    await asyncio.to_thread(app.state.database.close)


async def log_in(x_user: str = Header("guest")):
    user.set(x_user)


app = FastAPI(lifespan=lifespan, dependencies=[Depends(log_in)])


def price_of(name):
    with app.state.lock:
        row = app.state.database.execute("select cents from prices where name=?", [name]).fetchone()
    if row is None:
        raise HTTPException(404, f"no {name} for {user.get()}")
    return row[0]


async def price_by_helper(name):
    return await asyncio.to_thread(price_of, name)


@app.get("/price/{name}")
async def price(name: str):
    return await price_by_helper(name)


@app.get("/total")
async def total(count: int):
    """Each thread calls back into the loop, which needs a further thread."""
    loop = asyncio.get_running_loop()

    def ask():
        return asyncio.run_coroutine_threadsafe(price_by_helper("tea"), loop).result()

    return sum(await asyncio.gather(*(asyncio.to_thread(ask) for _ in range(count))))


@app.post("/password")
async def password(text: str, tasks: BackgroundTasks):
    tasks.add_task(asyncio.to_thread, audit.append, user.get())
    return (await asyncio.to_thread(hashlib.scrypt, text.encode(), salt=b"s", n=64, r=8, p=1)).hex()


@app.get("/score")
async def score(scale: float):
    return await asyncio.to_thread(lambda: (app.state.weights @ app.state.weights).sum() * scale)


@app.get("/sync")
def sync():
    """FastAPI runs it on a thread of anyio's, where it starts a loop of its own."""
    return asyncio.run(price_by_helper("tea"))


@app.get("/where")
async def where():
    return await asyncio.to_thread(lambda: [os.getpid(), threading.current_thread().name])


def is_on_aiocpu():
    return threading.current_thread().name.startswith("aiocpu")


def connection():
    yield is_on_aiocpu()


@app.get("/where-sync")
def where_sync(of_dependency: Annotated[bool, Depends(connection)]):
    return [of_dependency, is_on_aiocpu()]
