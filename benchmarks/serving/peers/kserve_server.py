"""KServe running the ONNX files of a Triton repository. It listens on every interface."""

import sys
from pathlib import Path

import kserve

from benchmarks.serving.peers.sessions import open_session


class OnnxModel(kserve.Model):
    def __init__(self, folder):
        super().__init__(folder.name)
        self.session = open_session(folder)
        self.ready = True

    async def predict(self, payload, headers=None):
        (y,) = self.session.run(None, {each.name: each.as_numpy() for each in payload.inputs})
        output = kserve.InferOutput("y", list(y.shape), "FP32")
        output.set_data_from_numpy(y, binary_data=True)
        return kserve.InferResponse(payload.id, self.name, [output], use_binary_outputs=True)


if __name__ == "__main__":
    repository, grpc_port, http_port = sys.argv[1:]
    server = kserve.ModelServer(int(http_port), int(grpc_port), enable_latency_logging=False)
    kserve.logging.logger.setLevel("WARNING")
    kserve.logging.trace_logger.setLevel("WARNING")
    server.start([OnnxModel(folder) for folder in Path(repository).iterdir()])
