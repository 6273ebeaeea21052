"""Calls the `arithmetic` model with the unmodified KServe client, and prints what came as JSON.

It runs in KServe's own environment: its protobuf names collide with tritonclient's.
"""

import asyncio
import json
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

MODEL = "arithmetic"


def request(binary, width=3):
    inputs = [InferInput(name, [1, width], "FP32") for name in "ab"]
    for each in inputs:
        each.set_data_from_numpy(np.arange(1, width + 1, dtype=np.float32)[None], binary)
    return InferRequest(MODEL, inputs, "mine", parameters={"binary_data_output": binary})


def answer(response):
    return {"id": response.id} | {each.name: each.as_numpy().tolist() for each in response.outputs}


async def converse(client, infer, *url):
    """Only the REST client takes the server's URL in every call."""
    async with client:
        (refusal,) = await asyncio.gather(infer(request(True, width=4)), return_exceptions=True)
        return {
            "live": await client.is_server_live(*url),
            "ready": await client.is_server_ready(*url),
            "model ready": await client.is_model_ready(*url, MODEL),
            "unknown model ready": await client.is_model_ready(*url, "unknown"),
            "binary": answer(await infer(request(binary=True))),
            "typed": answer(await infer(request(binary=False))),
            "refusal": str(refusal),
        }


async def over_grpc(address):
    client = InferenceGRPCClient(address)
    return await converse(client, client.infer)


async def over_rest(address):
    client, url = InferenceRESTClient(RESTConfig(protocol="v2")), f"http://{address}"
    return await converse(client, lambda each: client.infer(url, each, MODEL), url)


if __name__ == "__main__":
    transport, address = sys.argv[1:]
    print(json.dumps(asyncio.run({"grpc": over_grpc, "rest": over_rest}[transport](address))))
