import pytest
import torch

from kit.training import build_shuffled_batches, train


def run_training(checkpoint=None, interrupt_step=None, **options):
    weight, call_count, steps = torch.zeros(3, requires_grad=True), torch.zeros(1), []

    def compute_loss(step):
        if step == interrupt_step:
            raise KeyboardInterrupt
        steps.append(step)
        call_count.add_(1)
        return (weight - 1 + 0.1 * torch.randn(3)).square().sum()

    settings = {"steps": 40, "learning_rate": 0.1, "checkpoint": checkpoint, "save_every": 0} | options
    history = train({"weight": weight, "call_count": call_count}, compute_loss, **settings)
    return weight.tolist(), call_count.item(), history, steps


def test_train_resumes_to_uninterrupted_result(tmp_path):
    state = torch.get_rng_state()
    *uninterrupted, _ = run_training()
    assert uninterrupted[0] == pytest.approx([1, 1, 1], abs=0.2)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(KeyboardInterrupt):
        run_training(tmp_path / "a", interrupt_step=17)
    assert run_training(tmp_path / "a") == (*uninterrupted, list(range(17, 40)))
    assert run_training(tmp_path / "a") == (*uninterrupted, [])


def test_train_rejects_checkpoint_with_other_key(tmp_path):
    run_training(tmp_path / "a", key="one")
    with pytest.raises(ValueError, match="another model, data or settings"):
        run_training(tmp_path / "a", key="two")


def test_train_raises_on_divergence():
    weight = torch.zeros(1, requires_grad=True)
    with pytest.raises(ValueError, match="diverged at step 0"):
        train({"weight": weight}, lambda step: weight.log().sum(), steps=2, learning_rate=0.1)


def test_train_accumulates_yielded_loss_terms():
    def train_weight(yield_terms):
        weight, targets = torch.zeros(3, requires_grad=True), torch.tensor([1.0, 2.0, 4.0])

        def compute_loss(step):
            terms = ((weight - target).square().sum() for target in targets)
            return terms if yield_terms else sum(terms)

        return train({"weight": weight}, compute_loss, steps=5, learning_rate=0.1) + weight.tolist()

    assert train_weight(True) == pytest.approx(train_weight(False))


def test_build_shuffled_batches_covers_all_rows_per_epoch():
    rows = [row for batch in build_shuffled_batches(10, 4, 2.5, seed=0) for row in batch]
    assert len(rows) == 25
    assert sorted(rows[:10]) == sorted(rows[10:20]) == list(range(10))
    assert rows[:10] != rows[10:20]


@pytest.mark.parametrize(("has_checkpoint", "save_every"), [(True, 0), (True, 1000), (False, 0)])
def test_train_repeated_on_same_tensors_after_interrupt(has_checkpoint, save_every, tmp_path):
    options = {"steps": 8, "learning_rate": 0.1, "save_every": save_every}
    interrupt_steps = []

    def compute_terms(weight, step):
        yield (weight - step).square().mean() / 50
        if step in interrupt_steps:
            interrupt_steps.clear()
            raise KeyboardInterrupt
        yield weight.sin().mean() / 50

    expected, weight = torch.zeros(2, requires_grad=True), torch.zeros(2, requires_grad=True)
    train({"weight": expected}, lambda step: compute_terms(expected, step), **options)
    interrupt_steps.append(3)
    options["checkpoint"] = tmp_path / "a" if has_checkpoint else None
    with pytest.raises(KeyboardInterrupt):
        train({"weight": weight}, lambda step: compute_terms(weight, step), **options)
    weight.sum().backward()  # the caller's own gradient is ignored too
    train({"weight": weight}, lambda step: compute_terms(weight, step), **options)
    assert torch.equal(weight, expected)


def test_train_rejects_unwritable_checkpoint_before_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Cannot write"):
        run_training(tmp_path / "file" / "a", interrupt_step=0)


def test_train_rejects_checkpoint_whose_model_output_differs(tmp_path):
    def describe_model(output):
        return {"settings": {}, "output": [output], "tolerance": 0.01}

    run_training(tmp_path / "a", steps=1, model_description=describe_model(1.0))
    assert run_training(tmp_path / "a", steps=1, model_description=describe_model(1.001))[-1] == []
    with pytest.raises(ValueError, match="its output differs"):
        run_training(tmp_path / "a", steps=1, model_description=describe_model(1.1))
