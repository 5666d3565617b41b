#!/usr/bin/env python3
"""Save the result of each node of an ONNX model from ONNX Runtime, for `tensorjack diff`.

It needs `onnx`, `onnxruntime` and `safetensors`.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from safetensors.numpy import load_file, save_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--inputs", type=Path, required=True, help="a safetensors file")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    args = parser.parse_args()

    model = onnx.load(args.model, load_external_data=False)
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    names = [name for node in nodes for name in node.output if name]
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=it) for it in names if it not in declared)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(args.model.parent))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    results = zip(names, session.run(names, load_file(args.inputs)), strict=True)
    tensors = {
        name: np.array(value, np.float32 if value.dtype.kind == "f" else None, order="C")
        for name, value in results
        if isinstance(value, np.ndarray)
    }
    notes = {"observations.version": "1", "observations.order": json.dumps(list(tensors))}
    save_file(tensors, args.out, notes)
    print(f"saved {len(tensors)} values to {args.out}")


if __name__ == "__main__":
    main()
