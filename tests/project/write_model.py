"""Writes the `model.onnx` that the README's example opens, into the working folder."""

if __name__ == "__main__":
    import onnx.parser

    GRAPH = "g (float[n, 3, h, w] x) => (float[n, 3, 1, 1] y) { positive = Relu(x) y = GlobalAveragePool(positive) }"
    onnx.save(onnx.parser.parse_model(f'<opset_import: ["": 20]> {GRAPH}'), "model.onnx")
