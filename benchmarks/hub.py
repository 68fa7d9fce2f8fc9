"""The rows for PyTorch's own models: unmodified `transformers`, with and without one line of Pliant."""

import functools
import statistics

import numpy as np

from rows import Row
from timing import seconds
from workers import Worker, race, speed_up
from workloads import data

ENCODER, DECODER = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS, BATCHES = ("Gravity is", "The three laws of motion say that"), 48, 4


def padded_batches(size, seed):
    """Shuffled paragraphs, as the model's tokenizer pads them."""
    from transformers import AutoTokenizer

    tokenize = functools.partial(AutoTokenizer.from_pretrained(ENCODER), padding=True, truncation=True, max_length=256)
    texts = np.random.default_rng(seed).permutation(data.paragraphs())[: size * BATCHES].reshape(BATCHES, size)
    return [tokenize(batch.tolist(), return_tensors="pt") for batch in texts]


class Workload:
    """One engine's model. A pass gives an array, on which the engines must agree."""

    def __init__(self, engine, seed):
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(seed)
        self.torch = torch
        self.model = self.load(transformers, seed)
        if engine == "pliant":
            import pliant

            self.model = pliant.interop.without_padding(self.model) if self.has_padding else pliant.compile(self.model)
        self.first = self.run().numpy()

    def first_results(self):
        """What the untimed first pass gave."""
        return self.first

    def timed_pass(self):
        """The seconds of a pass."""
        return seconds(self.run)


class Embed(Workload):
    """The hidden states of the real tokens."""

    has_padding = True

    def load(self, transformers, seed):
        self.batches = padded_batches(32, seed)
        return transformers.AutoModel.from_pretrained(ENCODER)

    def run(self):
        with self.torch.no_grad():
            return self.torch.cat([self.model(**batch)[0][batch["attention_mask"] == 1] for batch in self.batches])


class Finetune(Workload):
    """The losses of a classifier's steps under PyTorch's AdamW. Dropout is off, so that the engines can agree."""

    has_padding = True

    def load(self, transformers, seed):
        self.batches = padded_batches(16, seed)
        settings = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, **settings).train()
        self.optimizer = self.torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        return model

    def run(self):
        return self.torch.tensor([self.step(batch) for batch in self.batches])

    def step(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(**batch, labels=batch["input_ids"][:, 1] % 2).loss
        loss.backward()
        self.optimizer.step()
        return loss.item()


class Generate(Workload):
    """The tokens of greedy decoding."""

    has_padding = False

    def load(self, transformers, seed):
        tokenizer = transformers.AutoTokenizer.from_pretrained(DECODER)
        self.prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
        return transformers.AutoModelForCausalLM.from_pretrained(DECODER, dtype=self.torch.float32)

    def run(self):
        options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
        return self.torch.cat([self.model.generate(**prompt, **options)[0] for prompt in self.prompts])


def measure(workload, title, target, rounds, options):
    """Race the two, and check that they agree."""
    with Worker(workload, "pliant", options.seed) as ours, Worker(workload, "torch", options.seed) as theirs:
        np.testing.assert_allclose(ours.call("first_results"), theirs.call("first_results"), rtol=1e-3, atol=1e-3)
        times = race({"pliant": ours, "torch": theirs}, rounds)
    detail = "{:.2f} s a pass; PyTorch {:.2f}".format(*map(statistics.median, times.values()))
    yield Row(
        f"`transformers`, {title}, against eager PyTorch", speed_up(times, "pliant", ["torch"])[0], target, detail
    )


class FirstCall:
    """BERT-base, in a process that has compiled nothing."""

    def __init__(self):
        import torch
        import transformers

        self.torch, self.model = torch, transformers.BertModel(transformers.BertConfig()).eval()

    def seconds(self, engine):
        """From before the compiler is imported to the first result."""
        torch = self.torch
        batch = {"input_ids": torch.arange(128).view(4, 32), "attention_mask": torch.ones(4, 32, dtype=torch.long)}

        def call():
            if engine == "torch":
                return torch.compile(self.model, dynamic=True)(**batch)
            import pliant

            return pliant.compile(self.model)(**batch)

        with torch.no_grad():
            return seconds(call)


def measure_first_call(options):
    """Each compiler's first call, with empty caches."""
    times = []
    for engine in ("pliant", "torch"):
        with Worker(FirstCall) as worker:
            times.append(worker.call("seconds", engine))
    detail = "{:.1f} s; {:.1f} s".format(*times)
    yield Row("`transformers`, first call of BERT-base, against torch.compile", times[1] / times[0], 10, detail)


# The target and the rounds of each. The longer a pass takes, the fewer rounds give a steady figure.
MEASURES = {
    "hub-embed": functools.partial(measure, Embed, "embedding padded batches", 4, 2),
    "hub-finetune": functools.partial(measure, Finetune, "fine-tuning on padded batches", 2.5, 2),
    "hub-generate": functools.partial(measure, Generate, "`generate`", 2, 3),
    "hub-first-call": measure_first_call,
}
