"""Unmodified models of `transformers`, tiny and with random weights."""

import copy

import pytest

import pliant
from pliant.interop import without_padding

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("error::pliant.RecompileWarning")

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 50}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-5)


def text(*lengths, left=False):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if left else mask
    return {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask.long()}


def rows_of(batch):
    return [ids[mask.bool()][None] for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]


def placed(rows, batch):
    """What each row got alone, where its tokens are."""
    values, mask = torch.cat([row[0] for row in rows]), batch["attention_mask"].bool()
    return values.new_zeros(*mask.shape, *values.shape[1:]).index_put((mask,), values)


def bert(kind="BertModel", **options):
    config = transformers.BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SMALL, **options)
    return getattr(transformers, kind)(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_key_value_heads=1, **SMALL)).eval()


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
@torch.no_grad()
def test_experts_take_one_program(experts):
    config = transformers.MixtralConfig(num_key_value_heads=1, num_local_experts=4, **SMALL)
    config._experts_implementation = experts
    model = transformers.MixtralForCausalLM(config).eval()
    fast = pliant.compile(model)
    for batch in (text(7, 3), text(2, 12, 9), text(1)):
        got, wanted = fast(**batch), model(**batch)
        assert (type(got), type(got.cache), list(got)) == (type(wanted), type(wanted.cache), list(wanted))
        same(got.logits, wanted.logits)
    assert fast.compile_count <= 2


def test_generate_gives_the_same_tokens():
    model = llama()
    fast = pliant.compile(model)
    for batch in (text(5), text(3, 8, left=True), text(2)):
        options = batch | {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
        assert fast.generate(**options).tolist() == model.generate(**options).tolist()
    assert 1 <= fast.compile_count <= 4


@torch.no_grad()
def test_hidden_states_and_attentions_get_their_padding_back():
    model, batch = bert(attn_implementation="eager").eval(), text(2, 5, left=True)
    options = {"output_hidden_states": True, "output_attentions": True}
    got = without_padding(model)(*batch.values(), **options)
    alone = [model(row, **options) for row in rows_of(batch)]
    same(got.hidden_states[0], placed([each.hidden_states[0] for each in alone], batch))
    same(got.pooler_output, torch.cat([each.pooler_output for each in alone]))
    same(got.attentions[0][0], torch.nn.functional.pad(alone[0].attentions[0][0], (3, 0, 3, 0)))


def test_each_row_gets_what_it_would_alone():
    model = llama()
    fast, weights = without_padding(model), list(model.parameters())
    for batch in (text(7, 3), text(4, 1, 9, left=True), text(1)):
        got = fast(**batch, labels=batch["input_ids"])
        alone = [model(row, labels=row) for row in rows_of(batch)]
        wanted = placed([each.logits for each in alone], batch)
        same(got.logits, wanted)
        same(*(torch.autograd.grad(each.sin().sum(), weights) for each in (got.logits, wanted)))
        counts = (batch["attention_mask"].sum(1) - 1).tolist()
        if sum(counts):
            same(got.loss, sum(each.loss * count for each, count in zip(alone, counts) if count) / sum(counts))
        assert got.cache.get_seq_length() == batch["input_ids"].shape[1]
    assert fast.compile_count == 1


@torch.no_grad()
def test_a_window_that_only_some_rows_exceed():
    config = transformers.MistralConfig(num_key_value_heads=1, sliding_window=4, **SMALL)
    model, batch = transformers.MistralModel(config).eval(), text(2, 9, 4)
    same(without_padding(model)(**batch)[0], placed([model(row)[0] for row in rows_of(batch)], batch))


@torch.no_grad()
def test_an_encoder_and_a_decoder_each_lose_their_padding():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    model, source, target = transformers.T5ForConditionalGeneration(config).eval(), text(6, 2), text(1, 4)
    got = without_padding(model)(**source, **{f"decoder_{name}": value for name, value in target.items()})
    alone = [model(first, decoder_input_ids=second) for first, second in zip(rows_of(source), rows_of(target))]
    same(got.logits, placed([each.logits for each in alone], target))
    same(got.encoder_last_hidden_state, placed([each.encoder_last_hidden_state for each in alone], source))


class Pooling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(50, 4)

    def forward(self, tokens, attention_mask):
        return (self.table(tokens) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class Embedding(Pooling):
    def forward(self, tokens, attention_mask):
        return self.table(tokens)


class AcrossRows(Pooling):
    def forward(self, tokens, attention_mask):
        return self.table(tokens).cumsum(0)


def test_a_model_of_ones_own_and_the_refusals():
    model, batch = Pooling(), text(4, 2)
    fast = without_padding(model)
    same(fast(*batch.values()), model(*batch.values()))
    with pytest.raises(ValueError, match="only 0 and 1"):
        fast(batch["input_ids"], batch["attention_mask"] * 2)
    with pytest.raises(ValueError, match="does not fit a mask"):
        fast(batch["input_ids"], batch["attention_mask"][:, 1:].contiguous())
    with pytest.raises(IndexError):
        fast(batch["input_ids"] + 50, batch["attention_mask"])
    line = AcrossRows.forward.__code__.co_firstlineno + 1
    with pytest.raises(NotImplementedError, match=rf"AcrossRows.*models.py:{line}.*cumsum"):
        without_padding(AcrossRows())(*batch.values())
    with pytest.raises(TypeError, match="attention_mask"):
        without_padding(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        without_padding(pliant.nn.Linear(2, 2))


def test_a_sentence_transformer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    bert().save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device="cpu"), ["a b c a b", "c", "b a"]
    fast = without_padding(model)
    for length in (16, 4):
        model.max_seq_length = length
        same(fast.encode(texts), model.encode(texts))
    assert fast.compile_count == 1
    assert list(fast.state_dict()) == list(model.state_dict())


@pytest.mark.parametrize("wrap", [pliant.compile, without_padding])
def test_trainer(wrap, tmp_path):
    def trained(model):
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
        options |= {"optim": "sgd", "learning_rate": 0.5, "report_to": [], "use_cpu": True, "disable_tqdm": True}
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=data)
        return trainer.train().training_loss, dict(model.state_dict())

    batch = text(5, 2, 7, 3)
    data = [{name: batch[name][row] for name in batch} | {"labels": row % 2} for row in range(4)]
    model = bert("BertForSequenceClassification")
    fast = wrap(copy.deepcopy(model))
    same(trained(fast), trained(model))
    assert fast.compile_count == 1


@pytest.mark.parametrize("is_outermost", [True, False])
def test_lora(is_outermost):
    peft = pytest.importorskip("peft")
    config, batch = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False), text(6, 6)
    base = llama()
    base.gradient_checkpointing_enable()
    inner = base if is_outermost else pliant.compile(base)
    adapted = peft.get_peft_model(inner, config).train()
    fast, weights = (
        pliant.compile(adapted) if is_outermost else adapted,
        [x for x in base.parameters() if x.requires_grad],
    )
    losses = [each(**batch, labels=batch["input_ids"]).loss for each in (fast, base)]
    same(*((loss, torch.autograd.grad(loss, weights)) for loss in losses))
    assert len(weights) == 2
    assert (fast if is_outermost else inner).compile_count == 1


def test_generate_compiles_an_encoder_too():
    config = transformers.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    fast, options = pliant.compile(model), {"max_new_tokens": 4, "num_beams": 2, "decoder_start_token_id": 0}
    for batch in (text(5, 2), text(3, 8, 4)):
        assert fast.generate(**batch, **options).tolist() == model.generate(**batch, **options).tolist()
    assert fast.encoder.compile_count == 1
    assert fast.compile_count <= 4


@torch.no_grad()
def test_other_compiled_code_gets_the_padding_back():
    fast, batch = without_padding(Embedding()), text(4, 2)
    with pytest.warns(pliant.RecompileWarning, match="a program of its own"):
        got = pliant.compile(lambda *args: fast(*args).mean(1))(*batch.values())
    same(got, fast(*batch.values()).mean(1))


@torch.no_grad()
def test_a_forward_that_is_wrapped_afterwards():
    fast, batch = without_padding(Embedding()), text(4, 2)
    before, forward = fast(*batch.values()), fast.forward
    fast.forward = lambda *args: 2 * forward(*args)
    same(fast(*batch.values()), 2 * before)
