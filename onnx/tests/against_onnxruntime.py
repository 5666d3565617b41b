#!/usr/bin/env python3
"""Compare `tensorjack run` with ONNX Runtime on what ONNX's own node tests leave out.

usage: against_onnxruntime.py BINARY BACKEND [NAME_PART]

Each case runs with its operands as inputs, and again as initializers, which takes the host's path.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.parser import parse_model
from safetensors.numpy import load_file, save_file

RANDOM = np.random.default_rng(0)
OPSETS = [helper.make_opsetid("com.microsoft", 1)]


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.03, shape).astype(np.float32)


def ints(dtype, *shape):
    info = np.iinfo(dtype)
    return RANDOM.integers(info.min, info.max, shape, dtype, endpoint=True)


def i64(values):
    return np.array(values, np.int64)


def i32(values):
    return np.array(values, np.int32)


def one(op, *operands, results=1, version=21, off_by=0, **attributes):
    domain, _, op = op.rpartition(".")
    inputs = {f"x{at}": np.asarray(it) for at, it in enumerate(operands) if it is not None}
    names = ["" if it is None else f"x{at}" for at, it in enumerate(operands)]
    outputs = results if isinstance(results, list) else [f"y{at}" for at in range(results)]
    node = helper.make_node(op, names, outputs, domain=domain and "com.microsoft", **attributes)
    ports = [onnx.ValueInfoProto(name=it) for it in outputs if it]
    graph = helper.make_graph([node], op, [], ports)
    opsets = [helper.make_opsetid("", version), *OPSETS]
    return f"{op} {attributes}", helper.make_model(graph, opset_imports=opsets), inputs, off_by


def text(name, source, **inputs):
    return name, parse_model('<opset_import: ["": 21, "own": 1]>' + source), inputs, 0


def integers():
    for dtype in [np.int8, np.uint8, np.int16, np.uint16, np.uint64, np.int64]:
        a, b = ints(dtype, 9), ints(dtype, 9) >> np.arange(9).astype(dtype) % 7 | 1
        for op in ["Add", "Sub", "Mul", "Div", "Mod", "Less", "BitwiseXor"]:
            yield one(op, a, b)
        for to in [1, 2, 3, 4, 5, 6, 7, 9, 12, 13]:
            yield one("Cast", a, to=to)
        yield one("BitwiseNot", a)
    big = ints(np.uint64, 8)
    yield one("Max", big, big[::-1].copy())
    yield one("Div", big, np.uint64([3] * 8))
    yield one("BitShift", big, np.uint64([0, 1, 2, 9, 31, 32, 62, 63]), direction="RIGHT")
    yield one("Cast", np.float32([1.5e19, 3.7]), to=13)
    yield one("Neg", np.int8([-128, 5]))


def shapes():
    x = floats(2, 3, 7)
    for start, end, step in [(-1, -(2**63), -1), (5, 1, -3), (99, -99, -2), (1, 2**63 - 1, 4)]:
        yield one("Slice", x, i64([start]), i64([end]), i64([-1]), i64([step]))
    yield one("Softmax", x, version=11)
    yield one("Squeeze", floats(1, 3, 1), version=11, axes=[-1])
    yield one("Split", x, results=2, version=11, axis=2, split=[3, 4])
    yield one("Gather", x, i64([[-1, 0], [2, 2]]), axis=1)
    yield one("GatherND", x, i64([[[-1, 3]], [[0, -7]]]), batch_dims=1)
    yield one("ReduceProd", i64([[2, 3, 4], [5, 6, 7]]), i64([0]))
    yield one("Range", i64(9), i64(-2), i64(-4))
    yield one("Range", i64(0), i64(500), i64(1))
    yield one("Expand", i64([[1], [2]]), i64([300, 1, 3]))
    yield one("Pad", x, i64([0, -1, 2, 0, 1, -1]), mode="edge")
    yield one("Concat", i64([1, 2]), i64([]), i64([3]), axis=0)


def images():
    x = floats(2, 4, 7, 8)
    for auto in ["SAME_UPPER", "SAME_LOWER", "VALID"]:
        window = {"auto_pad": auto, "strides": [2, 3]}
        yield one("Conv", x, floats(6, 2, 2, 3), floats(6), group=2, **window)
        yield one("ConvTranspose", x, floats(4, 3, 3, 4), floats(6), group=2, **window)
        yield one("AveragePool", x, kernel_shape=[2, 3], count_include_pad=1, **window)
    for pads, more in [([2, 0, 1, 3], [1, 0]), ([1, 1, 1, 1], [1, 2])]:
        yield one(
            "ConvTranspose", x, floats(4, 3, 3, 4), strides=[2, 3], pads=pads, output_padding=more
        )
    yield one(
        "ConvTranspose", floats(1, 4, 2, 3, 2), floats(4, 2, 2, 2, 3), strides=[2, 1, 3], group=2
    )
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1}
    yield one("MaxPool", x, results=2, **window)
    yield one("AveragePool", x, **window)
    ways = ["half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners"]
    for mode, way in itertools.product(["nearest", "linear", "cubic"], ways):
        settings = {"mode": mode, "coordinate_transformation_mode": way}
        yield one("Resize", x, None, None, i64([2, 4, 17, 5]), **settings)
    yield one("Resize", x, np.float32([1, 1, 2, 3]), version=10)


def recurrent():
    for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
        weights = floats(2, 3 * gates, 4), floats(2, 3 * gates, 3), floats(2, 6 * gates)
        more = [floats(2, 2, 3), floats(2, 9)] if op == "LSTM" else []
        operands = floats(5, 2, 4), *weights, i32([3, 5]), floats(2, 2, 3), *more
        settings = {"direction": "bidirectional", "hidden_size": 3, "results": 2 + bool(more)}
        yield one(op, *operands, **settings)
        if op == "GRU":
            yield one(op, *operands, linear_before_reset=1, **settings)


def quantized():
    u8, i8 = np.uint8, np.int8
    high = np.full([2, 1500], 255, u8) - ints(u8, 2, 1500) // 128
    yield one("MatMulInteger", high, high.T.copy(), u8(1), u8([0, 3]))
    yield one("ConvInteger", ints(u8, 1, 80, 4, 4), ints(u8, 4, 40, 3, 3), u8(3), u8(9), group=2)
    yield one("DynamicQuantizeLinear", np.zeros([3], np.float32), results=3)
    image, out = (ints(u8, 2, 4, 5, 5), scales(), u8(120)), (scales() * 9, u8(100))
    filters = ints(i8, 6, 4, 2, 2) // 2, scales(6), np.zeros([6], i8)
    yield one("QLinearConv", *image, *filters, *out, i32(range(0, 6000, 1000)), off_by=1)
    for op in ["QLinearAdd", "QLinearMul"]:
        yield one(f"ms.{op}", *image, ints(u8, 5), scales(), u8(7), *out, off_by=1)
    for op in ["QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"]:
        yield one(f"ms.{op}", *image, scales(), u8(100), off_by=1)
    yield one("ms.QLinearAveragePool", *image, *out, kernel_shape=[2, 2], off_by=1)
    yield one("ms.QLinearSoftmax", *image, np.float32(1 / 256), u8(0), axis=1, opset=13, off_by=1)
    yield one("ms.QLinearConcat", *out, *image, *image, axis=1, off_by=1)
    a, b = ints(u8, 3, 8), ints(i8, 8, 5) // 2
    yield one(
        "ms.QGemm",
        a,
        scales(),
        u8(9),
        b.T.copy(),
        scales(5),
        np.zeros([5], i8),
        i32(range(5)),
        *out,
        transB=1,
        off_by=1,
    )
    yield one("ms.MatMulIntegerToFloat", a, b, scales(), scales(5), u8(9), None, floats(5))
    yield one("ms.DynamicQuantizeMatMul", floats(3, 8), b, scales(5), None, floats(5))
    for bits, block, depth, is_half in itertools.product(
        [4, 8], [16, 64], [80, 192], [True, False]
    ):
        across = -(-depth // block)
        steps = scales(5 * across).astype(np.float16 if is_half else np.float32).astype(np.float32)
        for zeros in [None, ints(u8, 5 * -(-across * bits // 8))]:
            operands = floats(2, 3, depth), ints(u8, 5, across, block * bits // 8), steps, zeros
            yield one(
                "ms.MatMulNBits",
                *operands,
                None,
                floats(5),
                K=depth,
                N=5,
                bits=bits,
                block_size=block,
            )
    for zeros in [None, ints(u8, 6, 1)]:
        yield one(
            "ms.GatherBlockQuantized",
            ints(u8, 6, 16),
            i64([[5, 0]]),
            scales(6, 2),
            zeros,
            block_size=16,
        )


def transformers():
    x, vectors = floats(2, 3, 32), [floats(32) for _ in range(3)]
    tables, kept = (floats(20, 8), floats(20, 8)), ["y", "", "", "sum"]
    yield one("SimplifiedLayerNormalization", x, vectors[0], epsilon=0.1)
    yield one("ms.SkipSimplifiedLayerNormalization", x, floats(2, 3, 32), vectors[0], results=kept)
    yield one("ms.SkipLayerNormalization", x, floats(2, 3, 32), *vectors, results=kept, epsilon=0.1)
    ids, mask = i32([[4, 0, 2], [1, 1, 3]]), i32([[1, 1, 0], [1, 1, 1]])
    embeddings = floats(5, 32), floats(9, 32), floats(2, 32)
    yield one("ms.EmbedLayerNormalization", ids, mask, *embeddings, *vectors[:2], mask, results=2)
    for op in ["BiasGelu", "FastGelu"]:
        yield one(f"ms.{op}", x, vectors[0])
    yield one("ms.QuickGelu", x)
    yield one("ms.FusedMatMul", x, floats(5, 32), transB=1, alpha=0.3)
    yield one("ms.RotaryEmbedding", x, ids.astype(np.int64), *tables)
    yield one("ms.RotaryEmbedding", floats(2, 2, 3, 16), i64([5]), *tables, interleaved=1)
    yield one(
        "ms.RotaryEmbedding",
        floats(2, 3, 48),
        i64([5]),
        *tables,
        num_heads=2,
        rotary_embedding_dim=16,
    )
    for padding in [mask, i32([2, 3])]:
        yield one("ms.Attention", x, floats(32, 48) / 4, floats(48), padding, num_heads=2)
    past = floats(2, 2, 4, 16), floats(2, 2, 4, 16)
    yield one(
        "ms.MultiHeadAttention",
        x,
        floats(2, 3, 32),
        floats(2, 3, 32),
        floats(96),
        mask,
        num_heads=2,
    )
    yield one(
        "ms.MultiHeadAttention",
        x,
        x,
        x,
        None,
        None,
        floats(1, 2, 3, 7),
        *past,
        num_heads=2,
        unidirectional=1,
        results=3,
    )
    heads = {"num_heads": 4, "kv_num_heads": 2, "results": 3}
    for settings in [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 1.5, "scale": 0.4}]:
        rotary = tables if "do_rotary" in settings else ()
        for batch, new, held in [(2, 3, 0), (2, 1, 4), (1, 3, 4)]:
            cache = floats(batch, 2, held, 16), floats(batch, 2, held, 16)
            lens = i32([new + held - 1] * batch), i32(new + held)
            qkv = [floats(batch, new, width) for width in (64, 32, 32)]
            yield one("ms.GroupQueryAttention", *qkv, *cache, *lens, *rotary, **heads, **settings)
    filled = np.arange(9).reshape(9, 1) < i32([2, 5]).reshape(2, 1, 1, 1)
    packed = floats(2, 1, 128), None, None, *(floats(2, 2, 9, 16) * filled for _ in range(2))
    yield one("ms.GroupQueryAttention", *packed, i32([2, 5]), i32(6), *tables, do_rotary=1, **heads)


def graphs():
    yield text(
        "a loop that ends by its data",
        """g () => (last, all) {
            going = Constant <value = bool {1}> ()
            last, all = Loop (most, going, x) <body = b (int64 turn, bool was, float[3] a)
                => (bool is, float[3] b, float[3] c) {
                b = Add (a, x)
                step = CastLike (turn, x)
                c = Mul (b, step)
                peak = ReduceMax <keepdims = 0> (b)
                is = Less (peak, limit)
            }>
        }""",
        most=i64(9), x=np.float32([1, 2, 3]), limit=np.array(11, np.float32),
    )  # fmt: skip
    yield text(
        "a scan backwards along another axis",
        """g () => (total, all) {
            total, all = Scan (first, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[2] a, float[2] b) => (float[2] c, float[2] d) {
                    c = Sub (b, a)
                    d = Neg (c)
                }>
        }""",
        first=floats(2), x=floats(2, 5),
    )  # fmt: skip
    yield text(
        "sequences",
        """g () => (joined, picked, len) {
            parts = SplitToSequence <axis = 1, keepdims = 0> (x)
            picked = SequenceAt (parts, at)
            more = SequenceInsert (parts, picked, at)
            fewer = SequenceErase (more)
            len = SequenceLength (fewer)
            joined = ConcatFromSequence <axis = 0, new_axis = 1> (fewer)
        }""",
        x=floats(2, 5), at=i64(-3),
    )  # fmt: skip
    yield text(
        "functions with attributes",
        """g () => (y) {
            a = own.Twice <slope = 0.3> (x)
            y = own.Leak (a)
        }
        <opset_import: ["": 21, "own": 1], domain: "own">
        Twice <slope> (x) => (y) {
            a = own.Leak <rate: float = @slope> (x)
            y = Add (a, x)
        }
        <opset_import: ["": 21], domain: "own">
        Leak <rate: float = 0.7> (x) => (y) { y = LeakyRelu <alpha: float = @rate> (x) }""",
        x=floats(9),
    )


def check(command, model, inputs, off_by, folder):
    model.ir_version = 10
    for name, value in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, value.shape))
    names = [port.name for port in model.graph.output]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = dict(
        zip(names, session.run(names, {k: v.copy() for k, v in inputs.items()}), strict=True)
    )
    for port in model.graph.output:
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(expected[port.name].dtype)
    for given in [inputs, {}]:
        if not given:
            model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in inputs.items())
        onnx.save(model, folder / "model.onnx")
        save_file(given, folder / "in")
        files = f"--model={folder}/model.onnx", f"--inputs={folder}/in", f"--out={folder}/out"
        result = subprocess.run([*command, *files], capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        actual = load_file(folder / "out")
        for name, wanted in expected.items():
            if wanted.dtype.kind == "f":
                slack = 1e-5 * max(1, abs(wanted).max())
                np.testing.assert_allclose(actual[name], wanted, 1e-5, slack, strict=True)
            elif off_by:
                assert abs(actual[name].astype(int) - wanted).max() <= off_by
            else:
                np.testing.assert_array_equal(actual[name], wanted, strict=True)


def main(binary, backend, part=""):
    onnxruntime.set_default_logger_severity(3)
    families = [integers, shapes, images, recurrent, quantized, transformers, graphs]
    cases, failed = [case for family in families for case in family() if part in case[0]], 0
    with tempfile.TemporaryDirectory() as folder:
        for name, *case in cases:
            try:
                check([binary, "run", f"--backend={backend}"], *case, Path(folder))
            except AssertionError as error:
                failed += 1
                print(f"{name}: {' '.join(str(error).split())[:300]}")
    print(f"{backend}: {len(cases) - failed} of {len(cases)} agree")
    return int(failed > 0 or not cases)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
