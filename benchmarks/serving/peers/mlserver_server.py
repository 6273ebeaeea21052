"""MLServer running the ONNX files of a Triton repository."""

import sys
from pathlib import Path

import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from benchmarks.serving.peers.sessions import open_session


class OnnxModel(MLModel):
    async def load(self):
        self.session = open_session(Path(self.settings.parameters.uri))
        return True

    async def predict(self, payload):
        feeds = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        (y,) = self.session.run(None, feeds)
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("y", y)])


async def serve(repository, grpc_port, http_port):
    # Worker processes, access logs and metrics would each cost it CPU.
    settings = Settings(
        host="127.0.0.1",
        grpc_port=grpc_port,
        http_port=http_port,
        parallel_workers=0,
        debug=False,
        metrics_endpoint=None,
    )
    models = [
        ModelSettings(name=folder.name, implementation=OnnxModel, parameters={"uri": str(folder)})
        for folder in Path(repository).iterdir()
    ]
    await MLServer(settings).start(models)


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
