"""What one process sees inside training loops of many kinds, and that watching changes nothing."""

import copy
import gc
import io
import pickle
import threading
import traceback
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from ranktrack import list_runs, make_tracker
from ranktrack._api.sources import WandbSource, WriterSource
from ranktrack._capture import stacks
from ranktrack._diagnosis.evidence.locations import Locator
from ranktrack._model.training import (
    BACKWARDS,
    GRADIENT,
    HAS_GRADIENT,
    HAS_LOSS,
    IS_SCALED,
    LOGGED_STEP,
    LOSS,
    OPTIMIZER,
    SECONDS,
    STEP,
    TIME,
)
from ranktrack._worker.training import gradients, rows, watch
from tests.worker.training.common import (
    assert_values,
    batch,
    loss_of,
    own_values,
    receiving,
    sgd,
    small_model,
    train,
    watching,
)

pytestmark = pytest.mark.slow


def test_a_step_sums_its_passes():
    model = small_model()
    optimizer = sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    expected = []
    with watching() as received:
        for step in range(3):
            expected.append(np.sum([own_values(model, batch(step, part)) for part in range(4)], axis=0))
            for part in range(4):
                loss = loss_of(model, batch(step, part))
                loss.backward()
                loss.detach().zero_()
            optimizer.step()
            scheduler.step()
    found = received.rows()
    assert_values(found, expected, passes=4)
    np.testing.assert_equal(found[SECONDS], [np.nan, *np.diff(found[TIME])])
    assert not found[IS_SCALED].any()


def test_each_optimizer_of_a_gan_has_its_own_count_and_parameter():
    generator = small_model()
    critic = torch.nn.Sequential(torch.nn.Linear(1, 3, bias=False), torch.nn.Linear(3, 1))
    both = torch.nn.Sequential(*generator, critic)
    optimizers = [sgd(critic), sgd(generator)]
    expected = [[], []]
    with watching() as received:
        for step in range(9):
            number = int(step % 3 == 2)
            model, inputs = (both, batch(step)) if number else (critic, generator(batch(step)).detach())
            expected[number].append(own_values(model, inputs))
            loss_of(model, inputs).backward()
            optimizers[number].step()
    found = received.rows()
    assert found[OPTIMIZER].tolist() == [0, 0, 1] * 3
    assert_values(found[:, found[OPTIMIZER] == 0], expected[0])
    generators = found[:, found[OPTIMIZER] == 1]
    assert generators[HAS_GRADIENT].tolist() == [0, 1, 1]
    np.testing.assert_allclose(generators[[LOSS, GRADIENT], 1:].T, expected[1][1:], rtol=1e-5)


def test_a_step_inside_a_step_and_further_calls_of_a_closure_do_not_count():
    class Outer(torch.optim.LBFGS):
        def step(self, closure):
            return super().step(closure)

    model = small_model()
    torch.optim.LBFGS(model.parameters())  # From now on, torch hooks the step of both classes.
    optimizer = Outer(model.parameters(), max_iter=3)
    calls = []

    def closure():
        optimizer.zero_grad()
        calls.append(loss_of(model, batch(0)))
        calls[-1].backward()
        return calls[-1]

    expected = []
    with watching() as received:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(2):
            expected.append(own_values(model, batch(0)))
            optimizer.step(closure)
    assert len(calls) > 2
    assert_values(received.rows(), expected)


def test_optimizers_that_step_inside_the_pass_count_as_one():
    model = small_model()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
    expected = []
    with watching() as received:
        for step in range(3):
            expected.append(own_values(model, batch(step)))
            loss_of(model, batch(step)).backward()
    assert_values(received.rows(), expected)


def test_optimizers_that_are_made_again_and_again_are_bounded():
    model = small_model()
    with watching() as received:
        for _ in range(40):
            train(model, sgd(model), 1)
    assert received.rows()[OPTIMIZER].tolist() == list(range(watch.MOST_OPTIMIZERS))
    assert not any(parameter._backward_hooks for parameter in model.parameters())


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing_adds_no_pass(use_reentrant):
    model = small_model()
    optimizer = sgd(model)
    expected = [own_values(model, batch(0))]
    with watching() as received:
        checkpoint(loss_of, model, batch(0).requires_grad_(), use_reentrant=use_reentrant).backward()
        optimizer.step()
    assert_values(received.rows(), expected)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_scalers_factor_is_removed_and_a_skipped_step_has_its_row(is_fused):
    model = small_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=is_fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=1)
    expected = []
    with watching() as received:
        for step in range(4):
            expected.append(own_values(model, batch(step)))
            optimizer.zero_grad()
            loss = loss_of(model, batch(step))
            if step == 1:
                loss.register_hook(lambda gradient: gradient * torch.inf)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    found = received.rows()
    assert found[IS_SCALED].all() and not np.isfinite(found[GRADIENT, 1])
    found[GRADIENT, 1] = expected[1][1]
    assert_values(found, expected)


def test_half_precision_has_values_only_if_its_scaler_is_known():
    model = torch.nn.Linear(64, 1, bias=False).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    with watching() as received:
        for scale in (scaler.scale, lambda loss: loss * 2):
            scale(model(torch.full((64,), 20_000.0).half()).float().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert received.rows()[[HAS_LOSS, HAS_GRADIENT, IS_SCALED]].T.tolist() == [[1, 1, 1], [0, 0, 1]]
    assert received.rows()[GRADIENT, 0] == 160_000


def test_the_parameter_is_early_small_and_trained():
    def chosen(*layers):
        model = torch.nn.Sequential(*layers, *(torch.nn.Linear(8, 8) for _ in range(4)))
        parameter = gradients.early_parameter([model(torch.tensor([1])).sum()])
        return next(name for name, each in model.named_parameters() if each is parameter)

    assert chosen(torch.nn.Embedding(10, 8)) == "0.weight"
    assert chosen(torch.nn.Embedding(10, 8).requires_grad_(False), torch.nn.RMSNorm(8)) == "1.weight"
    assert chosen(torch.nn.Embedding(10_000, 8), torch.nn.RMSNorm(8)) == "1.weight"


def test_a_nan_of_the_backward_pass_shows_in_a_sparse_gradient_while_the_loss_is_finite():
    model = torch.nn.Embedding(100, 2, sparse=True)
    optimizer = sgd(model)
    with watching() as received:
        for factor in (1, 0):
            (model(torch.tensor([3])).square() * factor).sqrt().sum().backward()
            optimizer.step()
    assert np.isfinite(received.rows()[LOSS]).all()
    np.testing.assert_allclose(received.rows()[GRADIENT], [2**0.5, np.nan], rtol=1e-6)


def test_a_pass_from_no_scalar_has_no_loss_and_a_traced_step_is_none():
    model = small_model()
    with watching() as received:
        with FakeTensorMode():
            fake = torch.nn.Linear(4, 1)
            loss_of(fake, torch.ones(4)).backward()
            sgd(fake).step()
        model(batch(0)).backward(torch.ones(6, 1))
        sgd(model).step()
    assert received.rows()[[OPTIMIZER, BACKWARDS, HAS_LOSS, HAS_GRADIENT]].T.tolist() == [[0, 1, 0, 1]]


def test_the_logged_step_is_the_last_that_the_script_gave_or_got():
    def logged_steps(log, **settings):
        model = small_model()
        optimizer = sgd(model)
        with watching(**settings) as received:
            tracker = received.tracker
            wandb = WandbSource(tracker, syncs_tensorboard=False, is_beside_own_tracker=True)
            writer = WriterSource(tracker, "/tb", "/", is_beside_own_tracker=True)
            for step in range(4):
                log(tracker, wandb, writer, step)
                train(model, optimizer, 1)
                if settings:
                    tracker.flush()
        return received.rows()[LOGGED_STEP].tolist()

    def automatic(tracker, wandb, writer, step):
        tracker.log_metrics({"loss": 1})

    def among_phases(tracker, wandb, writer, step):
        tracker.log_metrics({"loss": 1})
        for _ in range(3):
            with tracker.phase("data"):
                pass

    def held_by_wandb(tracker, wandb, writer, step):
        if step:
            wandb.log_row({"loss": 1}, 5 * (step - 1), has_automatic_step=False)
        wandb.note_step(5 * step)

    def by_writer(tracker, wandb, writer, step):
        tracker.log_metrics({writer.key("loss"): 1}, step // 2)

    assert logged_steps(among_phases) == [0, 1, 2, 3]
    assert logged_steps(held_by_wandb) == [0, 5, 10, 15]
    assert logged_steps(by_writer) == [0, 0, 1, 1]
    assert logged_steps(automatic, run_id="again") == [0, 1, 2, 3]
    assert logged_steps(automatic, run_id="again")[1:] == [5, 6, 7]


def test_each_run_of_a_deferred_tracker_gets_its_own_steps_and_room_for_optimizers():
    model = small_model()
    optimizer = sgd(model)
    with watching(defer=True) as received:
        received.tracker.start_run()
        train(model, optimizer, 3)
        for _ in range(20):
            train(model, sgd(model), 1)
        received.tracker.start_run()
        train(model, optimizer, 2)
        train(model, sgd(model), 1)
    assert received.rows()[[OPTIMIZER, STEP]].T.tolist() == [[0, 4], [0, 5], [21, 1]]


def test_training_alone_does_not_give_a_deferred_tracker_a_run():
    model = small_model()
    with make_tracker(defer=True, rank=0):
        train(model, sgd(model), 3)
        make_tracker(run_id="only", rank=0).finish()
    assert [run.id for run in list_runs("runs")] == ["only"]


def test_notes_and_rows_are_bounded_and_no_sum_lacks_a_pass(monkeypatch):
    monkeypatch.setattr(watch, "MOST_NOTES", 7)
    monkeypatch.setattr(rows, "MOST_ROWS", 2)
    model = small_model()
    optimizer = sgd(model)
    is_released = threading.Event()
    with watching() as received:
        is_held = threading.Event()
        received.tracker._session.intake.post(lambda: (is_held.set(), is_released.wait(60)))
        is_held.wait(60)
        expected = train(model, optimizer, 20)
        loss_of(model, batch(0)).backward()
        is_released.set()
        received.tracker.flush()
        train(model, optimizer, 1)
        expected += train(model, optimizer, 1)
    assert received.rows()[STEP].tolist() == [2, 3, 22]
    np.testing.assert_allclose(received.rows()[LOSS], [expected[index][0] for index in (1, 2, -1)])


def test_watching_changes_no_bit_and_keeps_nothing_alive():
    def result():
        model = torch.nn.Sequential(small_model(), torch.nn.Dropout())
        optimizer = torch.optim.AdamW(model.parameters())
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            loss = loss_of(model, torch.randn(6, 4))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        weights = [parameter.tolist() for parameter in model.parameters()]
        alive = [weakref.ref(each) for each in (model, optimizer, loss, *model.parameters())]
        return (losses, weights, torch.get_rng_state().tolist()), alive

    expected, _ = result()
    with watching() as received:
        found, alive = result()
        gc.collect()
        assert not any(each() is not None for each in alive)
    assert found == expected
    assert received.rows()[LOSS].tolist() == expected[0]


def test_a_watched_model_is_saved_copied_and_swapped_as_any_other():
    model = small_model()
    with watching(), warnings.catch_warnings():
        train(model, sgd(model), 1)
        warnings.simplefilter("error")
        assert model[0].weight._backward_hooks
        torch.save(model, io.BytesIO())
        torch.utils.hooks.warn_if_has_hooks(model[0].weight)  # Sending it to another process does this.
        for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert not each[0].weight._backward_hooks
        torch.utils.swap_tensors(model[0].weight, torch.nn.Parameter(torch.ones(8, 4)))


@pytest.mark.parametrize("broken", ["norm_of", "early_parameter", "_losses"])
def test_a_hook_that_fails_warns_once_and_training_goes_on(broken, monkeypatch, capfd):
    model = small_model()
    expected = train(model, sgd(model), 3)
    monkeypatch.setattr(watch, broken, lambda _: 1 / 0)
    model = small_model()
    with watching() as received:
        assert train(model, sgd(model), 3) == expected
    assert capfd.readouterr().err.count("could not watch the training loop") == 1
    assert not received.rows().size


def test_no_traceback_or_location_shows_the_hooks():
    model = small_model()
    seen = []

    class Looking(torch.optim.SGD):
        def step(self):
            seen.append(stacks.main_stack())
            seen.append(Locator().locate_thread(threading.get_ident(), is_stuck=False).stack)
            raise ZeroDivisionError

    with watching():
        loss = loss_of(model, batch(0))
        loss.backward()
        with pytest.raises(RuntimeError, match="second time") as in_pass:
            loss.backward()
        with pytest.raises(ZeroDivisionError) as in_step:
            torch.amp.GradScaler(enabled=False).step(Looking(model.parameters()))
    seen += ["".join(traceback.format_tb(error.tb)) for error in (in_pass, in_step)]
    assert all("test_watch.py" in text and "hooks.py" not in text.replace("_hooks.py", "") for text in seen)


def test_the_last_rows_arrive_when_the_script_fails():
    model = small_model()
    with receiving() as received, pytest.raises(ZeroDivisionError), make_tracker(console="off"):
        expected = train(model, sgd(model), 3)
        raise ZeroDivisionError
    assert_values(received.rows(), expected)
