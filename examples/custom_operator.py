"""Call a custom operator that writes to its argument. It gets the caller's own memory, not a copy."""

import torch

addresses = []


@torch.library.custom_op("example::decay_towards", mutates_args=["average"])
def decay_towards(average: torch.Tensor, sample: torch.Tensor, rate: float) -> None:
    addresses.append(average.data_ptr())
    average.lerp_(sample, rate)


def track(averages: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    decay_towards(averages[1], sample.abs(), 0.5)  # One row of a larger tensor.
    return averages.sum(0)


sample = torch.tensor([-2.0, 4.0, -6.0])
eager_averages, averages = torch.ones(2, 3), torch.ones(2, 3)
expected = track(eager_averages, sample)
result = torch.compile(track, backend="mutsafe")(averages, sample)

print("averages:", averages.tolist())
print("written in place:", addresses[-1] == averages[1].data_ptr())
torch.testing.assert_close((result, averages), (expected, eager_averages))
