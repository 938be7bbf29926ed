"""State comes back as it was, or is refused."""

import enum
from collections import Counter, defaultdict, deque

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules

from fedcmi_flwr.models.trees import from_arrays, to_arrays


def test_two_names_of_one_thing_stay_so():
    steps, momentum = [1, (2, "a")], np.zeros(2)
    found = from_arrays(to_arrays({"a": steps, "m": [momentum, np.ones(2), momentum], "b": steps}))
    assert found["a"] is found["b"]
    assert found["a"] == steps
    assert found["m"][0] is found["m"][2] is not found["m"][1]


def test_only_a_tensor_that_is_itself_trained_comes_back_so():
    trained = torch.ones(2, requires_grad=True)
    found = from_arrays(to_arrays([trained, trained * 2, torch.zeros(2), trained]))
    assert [own.requires_grad for own in found] == [True, False, False, True]
    assert found[0] is found[3]


def test_an_enum_is_not_taken_for_its_value():
    with pytest.raises(TypeError, match="a Phase"):
        to_arrays([enum.IntEnum("Phase", "WARM COOL").WARM])


SCHEDULERS = [
    lambda o: schedules.MultiStepLR(o, [1, 3, 3], 0.3),
    lambda o: schedules.OneCycleLR(o, 0.3, total_steps=9),
    lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2),
    lambda o: schedules.LambdaLR(o, lambda epoch: 0.9**epoch),
    lambda o: schedules.CosineAnnealingWarmRestarts(o, 3),
    lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.MultiStepLR(o, [1])], [3]
    ),
    lambda o: schedules.ChainedScheduler([schedules.StepLR(o, 2), schedules.MultiStepLR(o, [3])]),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_an_optimizer_and_its_scheduler_go_on_from_their_state(schedule, sparse):
    def after_steps(*, restarts):
        table, state = torch.nn.Embedding.from_pretrained(torch.ones(3, 2), False, sparse=sparse), 0
        for step in range(6):
            if restarts or not step:
                optimizer = torch.optim.SGD(table.parameters(), 0.1, momentum=0.5)
                scheduler = schedule(optimizer)
            if restarts and step:
                optimizer.load_state_dict(state[0])
                scheduler.load_state_dict(state[1])
            optimizer.zero_grad()
            table(torch.tensor([step % 3])).square().sum().backward()
            optimizer.step()
            scheduler.step()
            state = from_arrays(to_arrays([optimizer.state_dict(), scheduler.state_dict()]))
        return table.weight

    torch.testing.assert_close(after_steps(restarts=True), after_steps(restarts=False))


def test_containers_come_back_as_their_own_kinds():
    kept = [Counter({(1, 2): 3}), defaultdict(list, a=[1]), deque([1, 2], 2), torch.Size([2, 3])]
    restored = from_arrays(to_arrays(kept))
    assert restored == kept
    assert list(map(type, restored)) == list(map(type, kept))
    assert (restored[1]["b"], restored[2].maxlen) == ([], 2)
