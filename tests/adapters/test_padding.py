"""Hidden positions are skipped wherever no result depends on them, and are zeros where the user gives them up."""

import io

import pytest
from torch_cases import randomised

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ft = pytest.importorskip("fastnorm.torch")
nn, F, assert_close = torch.nn, torch.nn.functional, torch.testing.assert_close

CLOSE = {"rtol": 1e-3, "atol": 2e-4}
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
MASKS = {
    "right": [[1] * 9, [1] * 4 + [0] * 5, [1] + [0] * 8],
    "left": [[0, 0] + [1] * 7, [0] * 8 + [1], [1] * 9],
    "scattered": [[1, 0] * 4 + [1], [1, 1, 0] * 3, [1] + [0] * 7 + [1]],
    "longer than a block of queries": [[1] * 150, [1] * 70 + [0] * 80],
    "none": [[1] * 5] * 4,
    "a whole sequence": [[1] * 5 + [0], [0] * 6],
}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def built(name, **options):
    kind = getattr(transformers, name)
    return randomised(kind(kind.config_class(**SIZES, intermediate_size=64, initializer_range=0.3, **options))).eval()


def batch(name):
    mask = torch.tensor(MASKS[name])
    return torch.randint(3, 50, mask.shape), mask


def is_skipped(fast):
    return "padding: skipped" in ft.report(fast) and "wherever" not in ft.report(fast)


@pytest.mark.parametrize("name", ["BertModel", "MPNetModel", "LlamaModel"])
def test_hidden_positions_are_zeros_only_on_request(name):
    model = built(name)
    usual, skipping = ft.optimize(model), ft.optimize(model, skip_padding=True)
    for kind in [*MASKS][:-1]:
        ids, mask = batch(kind)
        expected, y = model(ids, mask), skipping(ids, mask)
        assert_close(usual(ids, mask)[0], expected[0], **CLOSE)
        assert_close(y[0], expected[0] * mask[..., None], **CLOSE)
        assert not y[0][mask == 0].any()
        assert_close(y.get("pooler_output"), expected.get("pooler_output"), **CLOSE)
        if kind == "right":
            assert is_skipped(skipping)
            assert "skip_padding=True" in ft.report(usual)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForSequenceClassification"])
def test_a_classifier_skips_by_itself_unless_it_reads_a_hidden_position(name):
    model = built(name, use_cache=False)
    fast = ft.optimize(model)
    for kind in MASKS:
        ids, mask = batch(kind)
        assert_close(fast(ids * mask, mask).logits, model(ids * mask, mask).logits, **CLOSE)
        if kind in ("right", "left"):
            assert ("narrowed to one row: 3" in ft.report(fast)) == ("Bert" in name)
            assert is_skipped(fast) == (kind == "right" or "Llama" in name)


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.layer, self.conv, self.pool = (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
            nn.Conv1d(8, 8, 3),
            pool,
        )

    def forward(self, x, mask):
        return self.pool(self, self.layer(x, src_key_padding_mask=mask == 0), mask[..., None])


@pytest.mark.parametrize(
    ("pool", "skips"),
    [
        (lambda self, y, mask: F.normalize((y * mask).sum(1) / mask.sum(1)), True),
        (lambda self, y, mask: y.masked_fill(mask == 0, -1e9).amax(1), True),
        (lambda self, y, mask: y.mean(1), False),
        (lambda self, y, mask: (self.conv(F.pad(y.mT, (1, 1))).mT * mask).sum(1), False),
        (lambda self, y, mask: ((y + y.mean(1, keepdim=True)) * mask).sum(1), False),
    ],
)
def test_what_reads_across_positions(pool, skips):
    model, mask = randomised(Pooled(pool)).eval(), torch.tensor(MASKS["scattered"])
    fast, x = ft.optimize(model), torch.randn(3, 9, 8)
    assert_close(fast(x, mask), model(x, mask), **CLOSE)
    assert is_skipped(fast) == skips


class Wrapper(nn.Module):
    def __init__(self, masks):
        super().__init__()
        self.encoder, self.masks = built("BertModel"), masks

    def forward(self, ids, mask):
        hidden = self.encoder(ids, mask)[0]
        return (hidden * mask[..., None] if self.masks else hidden).mean(1)


@pytest.mark.parametrize("masks", [False, True])
def test_giving_up_hidden_positions_leaves_a_wrappers_pooling_as_it_was(masks):
    model, inputs = Wrapper(masks).eval(), batch("right")
    fast = ft.optimize(model, skip_padding=True)
    assert_close(fast(*inputs), model(*inputs), **CLOSE)
    assert is_skipped(fast) == masks


@pytest.mark.parametrize("convolves", [False, True])
def test_a_sentence_embedder_skips_unless_a_stage_reads_across_positions(tmp_path, convolves):
    embedders = pytest.importorskip("sentence_transformers")
    stages = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    built("BertModel").save_pretrained(tmp_path)
    words = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    between = [stages.CNN(32, 32, [3])] * convolves
    model = embedders.SentenceTransformer(modules=[stages.Transformer(str(tmp_path)), *between, stages.Pooling(32)])
    fast, texts = ft.optimize(model, skip_padding=True), ["a " * 9, "a"]
    assert_close(fast.encode(texts), model.encode(texts), **CLOSE)
    assert is_skipped(fast) != convolves


class Handwritten(nn.Module):
    """Its products come first and do not merge, and it reads its sizes from its input."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), nn.Linear(8, 8)

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = (each(x).view(batch, length, 2, 4).transpose(1, 2) for each in self.qkv)
        y = F.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0).transpose(1, 2)
        return (self.out(y.reshape(batch, length, 8)) * mask[..., None]).sum(1)


def test_a_users_own_attention_skips_and_keeps_a_nan_to_its_sequence():
    model = Handwritten().eval()
    fast = ft.optimize(model)
    for kind in "right", "left", "longer than a block of queries":
        mask = torch.tensor(MASKS[kind])
        x = torch.randn(*mask.shape, 8)
        if kind == "left":
            x[0, -1] = torch.nan
        assert_close(fast(x, mask), model(x, mask), equal_nan=True, **CLOSE)
        assert is_skipped(fast)


def test_the_report_says_why_the_latest_batch_was_computed():
    fast = ft.optimize(built("BertForSequenceClassification"))
    ids = torch.randint(3, 50, (2, 15))
    for hidden, words in (9, "padding: skipped"), (1, "too little"), (15, "a result depends"), (30, "no key"):
        fast(ids, (torch.arange(30) < 30 - hidden).long().view(2, 15))
        assert words in ft.report(fast)


def test_a_quantised_sentence_does_not_depend_on_its_batch_and_another_mask_plans_nothing(monkeypatch):
    fast = ft.optimize(built("BertModel"), quantize="int8", skip_padding=True)
    ids, mask = batch("scattered")
    y = fast(ids, mask)[0]
    monkeypatch.setattr("fastnorm._graph.executable.Executable._plan", None)
    mask[1] = mask[1].roll(3)
    ids[1] = 7
    mask[1, 0], mask[1, 1], mask[1, 2] = 1, 0, 1
    assert torch.equal(fast(ids, mask)[0][::2], y[::2])
    assert is_skipped(fast)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file():
    session = pytest.importorskip("fastnorm.onnx").InferenceSession

    class Hidden(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = built("BertModel")

        def forward(self, ids, mask):
            return self.bert(ids, mask)[0]

    model, file, axes = Hidden().eval(), io.BytesIO(), {0: "batch", 1: "length"}
    torch.onnx.export(
        model, batch("right"), file, input_names=["ids", "mask"], dynamic_axes={"ids": axes, "mask": axes}, dynamo=False
    )
    skipping = session(file.getvalue(), skip_padding=True)
    for kind in [*MASKS][:-1]:
        ids, mask = batch(kind)
        (y,) = skipping.run(None, {"ids": ids.numpy(), "mask": mask.numpy()})
        assert_close(torch.from_numpy(y), model(ids, mask) * mask[..., None], **CLOSE)
        assert ("padding: skipped\n" in skipping.report()) == (kind != "none")


@pytest.mark.parametrize("way", ["positions", "no mask", "a dict", "torch.nn"])
def test_warmup_finds_the_mask_however_it_is_passed(way):
    ids, masks = torch.ones(2, 6, dtype=torch.long), []

    class Text(nn.Module):
        def forward(self, input_ids, attention_mask=None):
            masks.append(attention_mask)

    class Features(nn.Module):
        def forward(self, features):
            masks.append(features["attention_mask"])

    class Layer(nn.Module):
        def forward(self, src, src_mask=None, src_key_padding_mask=None):
            masks.append(~src_key_padding_mask)

    model, *inputs = {
        "positions": (Text(), ids, ids),
        "no mask": (Text(), ids),
        "a dict": (Features(), {"input_ids": ids, "attention_mask": ids}),
        "torch.nn": (Layer(), torch.ones(2, 6, 4), None, ids == 0),
    }[way]
    ft.warmup(model.eval(), *inputs)
    rows = [mask[0].tolist() for mask in masks if mask is not None]
    assert all(row in rows for row in ([1] * 6, [1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]))
