"""Both of torch's ONNX exporters save its layers, and the newer one saves ours."""

import onnx
import torch

import rnncells
from tools.record import X, new_folder, save_outputs


class Model(torch.nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.encoder = kinds.LSTM(3, 4, 2, bidirectional=True, batch_first=True)
        self.decoder = kinds.GRU(3, 4, batch_first=True)
        self.bare = kinds.GRU(3, 4, bias=False, batch_first=True)

    def forward(self, x):
        return [layer(x)[0] for layer in self.children()]


def without_stack_traces(path):
    """They hold this machine's paths. The weights move to a second file, as larger ones would."""
    model = onnx.load(path)
    for node in model.graph.node:
        kept = [entry for entry in node.metadata_props if "stack_trace" not in entry.key]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    beside = {"location": f"{path.name}.data", "size_threshold": 128}
    onnx.save(model, path, save_as_external_data=True, **beside)


if __name__ == "__main__":
    torch.manual_seed(0)
    theirs, ours, x = Model(torch.nn).eval(), Model(rnncells).eval(), torch.from_numpy(X)
    ours.load_state_dict(theirs.state_dict())
    folder, names = new_folder("torch"), [name for name, _ in theirs.named_children()]
    save_outputs(folder, {name: y.detach() for name, y in zip(names, theirs(x))})
    torch.onnx.export(theirs, (x,), folder / "traced.onnx", dynamo=False)
    torch.onnx.export(theirs, (x,), folder / "sliced.onnx", dynamo=False, do_constant_folding=False)
    for model, path in ((theirs, folder / "dynamo.onnx"), (ours, folder / "ours.onnx")):
        torch.onnx.export(model, (x,), path, dynamo=True, external_data=False)
        without_stack_traces(path)
