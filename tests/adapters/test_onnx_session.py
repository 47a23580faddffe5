"""`InferenceSession`, used as ONNX Runtime's is."""

import gc
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx_text import InferenceSession, assert_agree, by_evaluator, by_runtime, is_native, model_of, onnx, session_of
from processes import needs_linux, run_alone, run_python
from support import integers, normal

f32 = np.float32
WORDS = np.arange(2000, dtype=f32).reshape(500, 4)
EMBED = (
    "g (int64[n] ids) => (float[n, 4] found, float[n, 4] negated) { found = Gather(words, ids) negated = Neg(found) }"
)


def test_it_describes_its_inputs_and_outputs_as_onnx_runtime_does():
    model = model_of(
        "g (float[n, ?, 3] x, int32[2] w) => (float[n, ?, 3] y, int32[2] z) { y = Neg(x) z = Neg(w) }",
        w=np.int32([1, 2]),
    )
    model.metadata_props.add(key="voice", value="low")
    ours, theirs = (
        InferenceSession(model),
        pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString()),
    )
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        found, expected = ([(x.name, x.shape, x.type) for x in getattr(each, method)()] for each in (ours, theirs))
        assert found == expected
    assert ours.get_modelmeta().custom_metadata_map == {"voice": "low"}
    assert ours.get_providers() == ["CPUExecutionProvider"]


def test_it_gives_the_outputs_asked_for_at_any_length():
    session = session_of(EMBED, words=WORDS)
    for ids in [7, -2], [], [3], list(range(500)):
        assert_agree(session.run(["negated", "found"], {"ids": np.int64(ids)}), [-WORDS[ids], WORDS[ids]], 0)
        assert len(session.run(["found"], {"ids": ids})) == 1


def test_results_share_no_memory_with_inputs_constants_or_each_other():
    session = session_of(
        "g (float[4] x) => (a, b, c, d, words) { a = Identity(x) b = Neg(x) c = Neg(x) d = Flatten(x) }", words=WORDS
    )
    x = np.ones(4, f32)
    for _ in range(2):
        for y, expected in zip(session.run(None, {"x": x}), [1, -1, -1, 1, WORDS], strict=True):
            assert_array_equal(y, expected)
            y += 5


def test_a_feed_may_have_any_layout():
    session = session_of("g (float[n, m] x) => (y) { y = Neg(x) }")
    unaligned = np.frombuffer(b"." + WORDS.tobytes(), f32, offset=1).reshape(WORDS.shape)
    for x in WORDS.T, WORDS[::-2], np.broadcast_to(f32(1), (3, 5)), WORDS.astype(">f4"), unaligned:
        assert_array_equal(session.run(None, {"x": x})[0], -x)


def test_an_initializer_that_is_an_input_is_a_default():
    session, x = (
        session_of("g (float[n, 500] x, float[500, 4] w) => (y) { y = MatMul(x, w) }", w=WORDS),
        np.ones((2, 500), f32),
    )
    for given in {}, {"w": WORDS + 1}, {}:
        assert_array_equal(session.run(None, {"x": x, **given})[0], x @ given.get("w", WORDS))


def test_a_packed_weight_still_serves_another_output(rng):
    weight, filter = integers(rng, (200, 100)), integers(rng, (64, 32, 3, 3))
    model = model_of(
        """g (float[n, 200] x, float[1, 32, 5, 5] z) => (a, b, c, d) {
            a = MatMul(x, w) b = Conv(z, f) c = Neg(w) d = Neg(f) }""",
        w=weight,
        f=filter,
    )
    session, feed = InferenceSession(model), {"x": integers(rng, (3, 200)), "z": integers(rng, (1, 32, 5, 5))}
    assert_agree(session.run(["a", "b"], feed), by_evaluator(model, feed)[:2])
    assert_agree(session.run(["c", "d"], feed), [-weight, -filter], 0)


def test_a_node_with_no_native_form_runs_between_programs_and_is_named(rng):
    model = model_of("g (float[n, 2, 2] x) => (y) { a = Neg(x) [determinant] b = Det(a) y = Neg(b) }")
    session, feed = InferenceSession(model), {"x": normal(rng, (3, 2, 2))}
    assert_agree(session.run(None, feed), by_evaluator(model, feed))
    assert "Det, since it has no native form: 'determinant'" in session.report()


@pytest.mark.parametrize("start", [2**63 - 1, -(2**63), -9, 2])
def test_a_slice_may_start_far_beyond_an_open_axis(start):
    constants = {"start": [start], "end": [-(2**63)], "axis": [0], "step": [-1]}
    model = model_of("g (float[n] x) => (float[m] y) { y = Slice(x, start, end, axis, step) }", **constants)
    assert_agree(InferenceSession(model).run(None, {"x": WORDS[1]}), by_runtime(model, {"x": WORDS[1]}))


def test_random_numbers_are_new_in_each_call():
    session = session_of("g (float[n] x) => (a, b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }")
    draws = np.array([y for _ in range(2) for y in session.run(None, {"x": np.zeros(40_000, f32)})])
    np.testing.assert_allclose(np.cov(draws), np.eye(4), atol=0.06)


def test_threads_share_a_session():
    session = session_of(EMBED, words=WORDS)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda count: session.run(None, {"ids": np.arange(count)}), range(500)))
    for count, (found, _) in enumerate(results):
        assert_array_equal(found, WORDS[:count])


def run_in_a_forked_child():
    session, ids = session_of(EMBED, words=WORDS), np.arange(200_000) % 500
    session.run(None, {"ids": ids})
    if (child := os.fork()) == 0:
        os._exit(any((session.run(None, {"ids": part})[0] != WORDS[part]).any() for part in (ids, ids[:1])))
    assert os.waitpid(child, 0)[1] == 0


@needs_linux
def test_a_forked_child_goes_on_with_a_session():
    run_alone(run_in_a_forked_child, env={"FASTNORM_NUM_THREADS": 2})


def test_weights_are_held_once_and_go_with_the_session(rng):
    weights = {name: normal(rng, (1024, 1024)) for name in "uvw"}
    model = model_of(
        "g (float[n, 1024] x) => (y) { a = MatMul(x, u) b = MatMul(x, v) c = Mul(a, b) y = MatMul(c, w) }", **weights
    )
    feed, size = {"x": normal(rng, (2, 1024))}, 3 * weights["w"].nbytes
    InferenceSession(model).run(None, feed)
    gc.disable()
    tracemalloc.start()
    try:
        session = InferenceSession(model)
        session.run(None, feed)
        assert size < tracemalloc.get_traced_memory()[0] < 1.2 * size
        del session
        assert tracemalloc.get_traced_memory()[0] < 0.2 * size
    finally:
        tracemalloc.stop()
        gc.enable()


def test_external_data_beside_the_model_or_linked_as_a_hub_does(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in blobs, snapshot:
        folder.mkdir()
    onnx.save(model_of(EMBED, words=WORDS), blobs / "model.onnx", save_as_external_data=True, location="data")
    sessions = [InferenceSession(blobs / "model.onnx")]
    for name, blob in ("model.onnx", "1f"), ("data", "2e"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / blob))
    for session in *sessions, InferenceSession(str(snapshot / "model.onnx")):
        assert_array_equal(session.run(None, {"ids": [9]})[0], WORDS[[9]])


def test_a_float16_file(rng):
    model = model_of(
        "g (float16[n, 16] x) => (y) { a = MatMul(x, w) b = LayerNormalization(a, s) c = Gelu(b) y = Softmax(c) }",
        w=normal(rng, (16, 16), np.float16),
        s=normal(rng, 16, np.float16),
    )
    session, feed = InferenceSession(model), {"x": normal(rng, (3, 16), np.float16)}
    assert_agree(session.run(None, feed), by_evaluator(model, feed), 5e-3)
    assert is_native(session)


def test_it_imports_no_other_runtime(tmp_path):
    onnx.save(model_of(EMBED, words=WORDS), path := tmp_path / "model.onnx")
    call = f"fastnorm.onnx.InferenceSession({str(path)!r}).run(None, {{'ids': [1]}})"
    program = f"import sys, fastnorm.onnx; {call}; print(*sys.modules)"
    assert not {"torch", "onnxruntime"} & set(run_python("-c", program).split())
