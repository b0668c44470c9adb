"""A web app in front of a farm that serves the demo model.

pip install fastapi uvicorn
farm up
uvicorn fastapi_app:app --app-dir examples
curl localhost:8000/classify -H 'Content-Type: application/json' -d '{"pixels": [[0, 0, 1, 1, 0, 0, 0, 0], ...]}'
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import numpy as np
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from farm import AsyncFarmClient, BadInput, DeadlineExceeded, FarmError, Overloaded, Unavailable

STATUS_CODES = {BadInput: 422, Overloaded: 429, Unavailable: 503, DeadlineExceeded: 504}

Row = Annotated[list[Annotated[float, Field(ge=0, le=1)]], Field(min_length=8, max_length=8)]


class Image(BaseModel):
    pixels: Annotated[list[Row], Field(min_length=8, max_length=8)]


class Guess(BaseModel):
    digit: int
    confidence: float


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncFarmClient]]:
    # One client for the whole process: the farm batches the requests of all its handlers.
    async with AsyncFarmClient(timeout=10) as client:
        yield {"farm": client}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(FarmError)
async def on_farm_error(request: Request, error: FarmError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS_CODES.get(type(error), 500))


@app.post("/classify")
async def classify(image: Image, request: Request) -> Guess:
    scores = await request.state.farm.infer(np.array(image.pixels, np.float32), "digits")
    return Guess(digit=scores.argmax(), confidence=scores.max())
