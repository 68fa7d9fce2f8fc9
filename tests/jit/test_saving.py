"""A loaded program does what the saved one did, and what cannot be saved is refused."""

import collections
import copy
import dataclasses
import subprocess
import sys
import types

import pytest
from jit.saved_programs import Classifier, Reader, filled, loaded, reloaded, saved, sentences, wave

import pliant
from pliant import jit, nn
from pliant.testing import assert_close


def two_derivatives(output, variables):
    first = pliant.autograd.grad(output.sin().sum(), variables, create_graph=True)
    return first, pliant.autograd.grad(sum(gradient.square().sum() for gradient in first), variables)


def test_a_module_keeps_its_state_and_is_differentiable_at_any_size():
    model = filled(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))).double()
    with pliant.no_grad():
        again = reloaded(jit.trace(model, wave(5, 3).double()))
    assert [name for name, _ in again.named_parameters()] == [name for name, _ in model.named_parameters()]
    assert_close(again.state_dict(), model.state_dict())
    for rows in (0, 1, 9):
        x = wave(rows, 3).double().requires_grad_()
        assert_close(*(two_derivatives(each(x), [x, *each.parameters()]) for each in (again, model)))
    assert again.compile_count == 1


def test_a_loop_over_jagged_input_has_gradients_for_the_weights():
    model = filled(Reader())
    again = reloaded(model, *sentences(2, 3))
    for lengths in ((4, 0, 1, 2), (1,)):
        outputs = [each(*sentences(*lengths))[1].values() for each in (again, model)]
        gradients = [pliant.autograd.grad(y.sum(), list(each.parameters())) for y, each in zip(outputs, (again, model))]
        assert_close(*gradients)


def test_a_new_process_needs_no_source(tmp_path):
    model, path = filled(Classifier()), tmp_path / "model.pliant"
    jit.save(jit.trace(model, (wave(2, 2, 6), 2.0)), path)
    program = (
        "import pliant, sys; print(pliant.jit.load(sys.argv[1])(pliant.ones(1, 2, 9), 3.0)['log_chances'].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=True).stdout
    found = pliant.tensor([[float(number) for number in printed.strip("[]\n").split(",")]])
    assert_close(found, model(pliant.ones(1, 2, 9), 3.0)["log_chances"].detach())


def test_it_trains_inside_a_compiled_step():
    model = filled(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))).train()
    again = reloaded(model, wave(4, 3))

    def stepper(module):
        optimizer = pliant.optim.SGD(module.parameters(), lr=0.1)

        def step(x):
            optimizer.zero_grad()
            module(x).sin().sum().backward()
            optimizer.step()

        return step

    compiled, eager = pliant.compile(stepper(again)), stepper(model)
    for rows in (4, 7):
        compiled(wave(rows, 3))
        eager(wave(rows, 3))
    assert_close(again.state_dict(), model.state_dict())
    assert compiled.compile_count == 1


def test_the_mode_is_fixed_only_where_it_matters():
    again = reloaded(nn.Sequential(nn.Linear(3, 3), nn.Dropout()).eval(), wave(2, 3))
    again.get_submodule("0").train()
    again(wave(2, 3))
    with pytest.raises(RuntimeError, match=r"saved with '1' in eval\(\) mode"):
        again.train()(wave(2, 3))


def test_tied_frozen_and_hidden_tensors_stay_so():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("scratch", wave(2), persistent=False)
    again = reloaded(model, wave(2, 3))
    assert again.get_parameter("0.weight") is again.get_parameter("1.weight")
    assert [parameter.requires_grad for parameter in again.parameters()] == [True, False, True]
    assert list(again.state_dict()) == list(model.state_dict())
    assert_close(again.scratch, model.scratch)


def test_it_can_be_copied_changed_and_saved_again():
    first = reloaded(nn.Linear(3, 2), wave(2, 3))
    second = copy.deepcopy(first)
    second.load_state_dict({"weight": pliant.zeros(2, 3), "bias": pliant.ones(2)})
    assert (
        second(wave(1, 3)).tolist() == reloaded(second)(wave(1, 3)).tolist() == [[1, 1]] != first(wave(1, 3)).tolist()
    )


def test_random_numbers_come_from_the_loading_process():
    def noisy(x):
        return x + pliant.rand_like(x)

    again = reloaded(noisy, wave(3))
    draws = []
    for function in (again, noisy):
        pliant.manual_seed(5)
        draws.append([function(wave(4)), function(wave(4)), pliant.rand(2)])
    assert_close(*draws)


def test_writes_reach_the_arguments_with_their_gradients():
    def scale(x, weight, total):
        with pliant.no_grad():
            total += x.sum()
        return x.mul_(weight), x + 1, x + 1

    again, outcomes = reloaded(scale, wave(3), wave(3), wave()), []
    for function in (again, scale):
        weight, x, total = wave(2, 2)[:, 0].requires_grad_(), wave(2, phase=1), wave(phase=1)
        same, first, second = function(x, weight, total)
        assert same is x
        assert not total.requires_grad
        first.detach().zero_()
        outcomes.append([x, total, second, pliant.autograd.grad(x.sum(), weight)])
    assert_close(*outcomes)
    x = wave(4)
    for others in ((x, x), (x[:3], x[1:])):
        with pytest.raises(RuntimeError, match="shares memory"):
            again(*others, wave())
    assert_close(x, wave(4))


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Batch:
    x: pliant.Tensor
    count: int


def test_nested_arguments_and_results():
    def mix(batch, extras, *, flag, shift):
        x = batch.x[: batch.count] * extras["scale"] + extras["more"][0] + shift
        return [Pair(x, None), Batch(x.sum().item(), x.shape[0]), {1: "text", "is_long": x.shape[0] > 2}, flag]

    again = reloaded(mix, Batch(wave(5), 2), {"scale": 2.0, "more": (wave(1),)}, flag=True, shift=1j)
    batch, extras = Batch(wave(7), 4), {"more": [wave(1, phase=2)], "scale": 3}
    found, expected = (each(batch, extras=extras, flag=True, shift=2j) for each in (again, mix))
    assert_close(found[0].left, expected[0].left)
    assert (found[1].x, found[1].count) == (pytest.approx(expected[1].x, rel=1e-5), 4)
    assert (found[0].right, *found[2:]) == (None, {1: "text", "is_long": True}, True)
    with pytest.raises(RuntimeError, match="argument flag to be True, but it is False"):
        again(batch, extras, flag=False, shift=2j)
    with pytest.raises(RuntimeError, match=r"batch\.x to be a dense float32 tensor of 1 dimensions"):
        again(Batch(wave(2).double(), 1), extras, flag=True, shift=2j)
    with pytest.raises(RuntimeError, match=r"batch\.count to be an int, but it is of type float"):
        again(Batch(wave(2), 1.5), extras, flag=True, shift=2j)
    with pytest.raises(RuntimeError, match=r"with the fields \['x', 'count'\]"):
        again(types.SimpleNamespace(x=wave(2), count=1, mask=wave(2)), extras, flag=True, shift=2j)
    with pytest.raises(RuntimeError, match="a dict with the keys"):
        again(batch, {}, flag=True, shift=2j)
    with pytest.raises(TypeError, match=r"\(batch, extras, flag=, shift=\)"):
        again(batch)


def test_tensors_among_the_attributes_of_a_dict_are_refused():
    entries = collections.OrderedDict(x=wave(2))
    entries.mask = wave(2)
    with pytest.raises(TypeError, match="tensors among its attributes"):
        saved(lambda entries: entries["x"] * entries.mask, entries)


def test_a_broken_assumption_names_its_line():
    again = reloaded(jit.trace(lambda x: x * 2 if x.shape[0] > 2 else x, wave(5)))
    assert_close(again(wave(3)), wave(3) * 2)
    with pytest.raises(RuntimeError, match=r"x\.shape\[0\] >= 3 at test_saving\.py:\d+, but x\.shape\[0\] is 2"):
        again(wave(2))


class TooShort(ValueError):
    pass


def test_checks_keep_their_messages_and_built_in_types():
    def pick(x, index):
        if x.shape[0] < 2:
            raise TooShort(f"only {x.shape[0]} {{rows}}")
        return x[index]

    again = reloaded(pick, wave(4), pliant.tensor([1]))
    with pytest.raises(IndexError, match="17"):
        again(wave(4), pliant.tensor([0, 17]))
    with pytest.raises(ValueError, match=r"only 1 \{rows\}"):
        again(wave(1), pliant.tensor([0]))


class Reversal(pliant.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -3 * grad


def test_a_custom_derivative_is_kept():
    x = wave(2).requires_grad_()
    reloaded(Reversal.apply, wave(4).requires_grad_())(x).sum().backward()
    assert x.grad.tolist() == [-3, -3]


class Counter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: -grad)
    return y


def scheduled():
    optimizer = pliant.optim.SGD([nn.Parameter(wave(1))], lr=0.1)
    scheduler = pliant.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    return lambda x: (scheduler.step(), x)[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Counter(), "changes self.calls"),
        (lambda x: x.sum().backward(), r"\.grad"),
        (hooked, "backward hook"),
        (lambda x: {"call": print}, r"the result\['call'\] is a function"),
        (scheduled(), "jit.save: cannot save"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(function, message, tmp_path):
    path = tmp_path / "program"
    path.write_text("before")
    with pytest.raises((RuntimeError, TypeError), match=message):
        jit.save(function, path, example_inputs=wave(2).requires_grad_())
    assert path.read_text() == "before"


def test_a_script_needs_a_call_or_an_example():
    scripted = jit.script(lambda x: x + len(x))
    with pytest.raises(RuntimeError, match="example_inputs"):
        saved(scripted)
    scripted(wave(2))
    assert_close(loaded(saved(scripted))(wave(5)), wave(5) + 5)


def attend(x):
    heads = x.unflatten(-1, (2, 2)).transpose(1, 2)
    return nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


@pytest.mark.parametrize(
    "function",
    [
        attend,
        lambda x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
        lambda x: x.to_padded().sin() + x.cumsum(1).amax(1, keepdim=True, initial=0),
    ],
)
def test_jagged_primitives_pass_the_checks_that_loading_adds(function):
    def batch(*lengths):
        values = wave(sum(lengths), 4).double().requires_grad_()
        return pliant.jagged.from_lengths(values, pliant.tensor(lengths)), values

    again = reloaded(function, batch(2, 3)[0])
    for lengths in ((3, 0, 1, 5), (0,)):
        x, values = batch(*lengths)
        outputs = [y.values() if y.is_nested else y for y in (again(x), function(x))]
        assert_close(*((y, pliant.autograd.grad(y.sin().sum(), values)) for y in outputs))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_write_that_depends_on_strides_follows_the_example_or_raises(is_transposed):
    def argument(transposed):
        return pliant.zeros(2, 3).T if transposed else pliant.zeros(3, 2)

    loaded, x = reloaded(lambda x: x.contiguous().add_(1), argument(is_transposed)), argument(is_transposed)
    assert loaded(x).sum() == 6 and x.sum() == (0 if is_transposed else 6)
    x = argument(not is_transposed)
    with pytest.raises(RuntimeError, match=r"x\.stride"):
        loaded(x)
    assert reloaded(lambda x: x.add_(1).flatten(), argument(is_transposed))(x).sum() == x.sum() == 6


def test_loaded_results_share_memory_as_the_originals_do():
    def function(x, y):
        doubled = y * 2
        y.data = y.data + 1
        return x.neg_()[1:], doubled[:2], doubled[1:], pliant.zeros_like(y).copy_(y)

    def effects(callee):
        x, y = pliant.arange(3.0), pliant.arange(4.0)
        tensors = [y.data, *callee(x, y), x, y]
        return [tensor.add_(1).tolist() for tensor in tensors]

    assert effects(reloaded(function, pliant.ones(2), pliant.ones(5))) == effects(function)


class Sign(pliant.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def doubled_in_a_branch(x):
    y = x.clone()
    if y.sum() > 0:
        y.mul_(2)
    return y + Sign.apply(x)


def test_a_file_has_the_derivative_for_an_input_that_needed_none_in_the_example():
    x = pliant.ones(2, requires_grad=True)
    reloaded(doubled_in_a_branch, pliant.ones(2))(x).sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_a_parameter_that_was_saved_frozen_can_be_trained():
    class Signed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(pliant.ones(2), requires_grad=False)

        def forward(self, x):
            return x * doubled_in_a_branch(self.weight)

    again = reloaded(Signed(), pliant.ones(2))
    assert not again(pliant.ones(2)).requires_grad
    again.requires_grad_()(pliant.ones(2)).sum().backward()
    assert again.weight.grad.tolist() == [5, 5]


@pytest.mark.parametrize("asks", [lambda x: (x + 1).requires_grad, lambda x: pliant.is_grad_enabled()])
def test_a_program_that_computes_otherwise_without_gradients_refuses_no_grad(asks):
    x = pliant.ones(2, requires_grad=True)
    again = reloaded(lambda x: x * (3 if asks(x) else 2), x)
    assert again(x).tolist() == [3, 3]
    with pliant.no_grad(), pytest.raises(RuntimeError, match="whether gradients are on"):
        again(x)


def test_a_program_that_only_passes_the_grad_mode_on_serves_no_grad():
    def tripled(x):
        with pliant.set_grad_enabled(pliant.is_grad_enabled()):
            return x * 3

    again = reloaded(tripled, pliant.ones(2))
    with pliant.no_grad():
        assert again(pliant.ones(2)).tolist() == [3, 3]


def test_a_program_that_asks_about_a_weight_follows_it_unless_that_becomes_a_constant():
    class Asking(nn.Linear):
        def forward(self, x):
            return x * self.weight.requires_grad + self.weight * 0

    model, x = Asking(1, 1), pliant.ones(1, 1)
    assert reloaded(lambda x: model(x), x)(x).item() == 1
    again = reloaded(model, x)
    assert again(x).item() == 1
    with pytest.raises(RuntimeError, match="weight did when it was saved"):
        again.requires_grad_(False)(x)


def test_a_program_that_was_told_of_a_history_refuses_an_argument_without_one():
    again = reloaded(lambda x: x * (3 if x.requires_grad else 2), pliant.ones(2, requires_grad=True))
    with pliant.no_grad():
        assert again(pliant.ones(2, requires_grad=True)).tolist() == [3, 3]
    for program in (again, reloaded(lambda x: again(x), pliant.ones(2, requires_grad=True))):
        with pytest.raises(RuntimeError, match="argument x did when it was saved"):
            program(pliant.ones(2))


@pytest.mark.parametrize("make", [pliant.tensor, pliant.jagged.from_list])
def test_a_view_from_no_grad_takes_the_first_history_of_its_base(make):
    def scaled_tail(x, weight):
        with pliant.no_grad():
            tail = x[:, 1:]
        x.mul_(weight)
        return tail.sum()

    rows, weight = [[1.0, 2.0], [3.0, 4.0]], pliant.tensor(2.0, requires_grad=True)
    reloaded(scaled_tail, make(rows), weight)(make(rows), weight).backward()
    assert weight.grad.item() == 6
    with pytest.raises(RuntimeError, match=r"argument x.* did when it was saved"):
        reloaded(scaled_tail, make(rows) * weight, weight)(make(rows), weight)


def test_a_program_that_asks_for_requires_grad_serves_only_the_answer_that_it_got():
    again = reloaded(lambda x: x * (3 if x.requires_grad else 2), pliant.ones(2))
    assert again(pliant.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="no derivative for argument x"):
        again(pliant.ones(2, requires_grad=True))
