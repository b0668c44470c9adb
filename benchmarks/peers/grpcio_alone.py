"""The least that a server on grpcio can do: it runs the model in its handler, with no farm, checks or batching."""

import os
import sys

import grpc
import numpy as np
import uvloop
import workloads
from tritonclient.grpc import service_pb2
from tritonclient.utils import triton_to_np_dtype

NAME = os.environ["WORKLOAD"]
WORKLOAD, MODEL = workloads.WORKLOADS[NAME], workloads.load(NAME)
DTYPE = triton_to_np_dtype(WORKLOAD.datatype)


def answer(data, reply):
    request = service_pb2.ModelInferRequest.FromString(data)
    output = MODEL(*(np.ndarray([1, *WORKLOAD.dims], DTYPE, raw) for raw in request.raw_input_contents))
    reply.outputs.add(name=WORKLOAD.output, datatype="FP32", shape=output.shape)
    reply.raw_output_contents.append(output.tobytes())
    return reply


async def infer(data, context):
    return answer(data, service_pb2.ModelInferResponse()).SerializeToString()


async def stream(_, context):
    while (data := await context.read()) is not grpc.aio.EOF:
        reply = service_pb2.ModelStreamInferResponse()
        answer(data, reply.infer_response)
        await context.write(reply.SerializeToString())


async def serve(address):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as the gateway does
    handlers = {
        "ModelInfer": grpc.unary_unary_rpc_method_handler(infer),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(stream),
    }
    service = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)
    server = grpc.aio.server(handlers=[service], options=[("grpc.enable_channelz", 0)])
    server.add_insecure_port(address)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
