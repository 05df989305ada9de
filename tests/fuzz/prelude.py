"""What generated programs call, and how they are compared. It needs only torch, as scripts quote it."""

import torch


def data(*shape, seed, dtype=torch.float32):
    """Small whole numbers, on which most arithmetic is exact, in a tensor that is no view."""
    values = torch.randint(-5, 5, shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    values = values + (values >= 0)
    return (values + 1j * values.flatten().roll(1).view(shape) if dtype.is_complex else values).to(
        torch.get_default_device(), dtype
    )


@torch.library.custom_op("fuzz::bump_", mutates_args=["target"])
def bump_(target: torch.Tensor) -> None:
    target.add_(1)


@torch.library.custom_op("fuzz::subtract_from_", mutates_args=["target"])
def subtract_from_(amount: torch.Tensor, target: torch.Tensor) -> None:
    target.sub_(amount.to(target.dtype, copy=True))


@torch.library.custom_op("fuzz::push_apart_", mutates_args=["first", "second"])
def push_apart_(first: torch.Tensor, second: torch.Tensor | None) -> None:
    first.add_(3)
    if second is not None:
        second.mul_(-2)


@torch.library.custom_op("fuzz::number_off_", mutates_args=["targets"])
def number_off_(targets: list[torch.Tensor]) -> None:
    for number, target in enumerate(targets):
        target.neg_().add_(number)


@torch.library.custom_op("fuzz::exchange_", mutates_args=["target"])
def exchange_(target: torch.Tensor, value: int) -> torch.Tensor:
    old = target.clone(memory_format=torch.contiguous_format)
    target.fill_(value)
    return old


exchange_.register_fake(lambda target, value: target.new_empty(target.shape))


def observe(f, call, order=1):
    """All that the caller of `f` can see, by name, with derivatives up to the first or the second order."""
    arguments, buffers, overwritten = call()
    versions = {name: tensor._version for name, tensor in arguments.items()}
    try:
        results = f(**arguments)
    except (IndexError, RuntimeError) as error:
        # Dynamo's errors are RuntimeErrors too, and may quote anything.
        about_index = "index" in str(error).lower() and not type(error).__module__.startswith("torch")
        if "bad" not in arguments or not about_index:
            raise
        return {"refusal of the bad index": True}
    tensors = {f"result {n}": tensor for n, tensor in enumerate(results)} | arguments | buffers
    seen = {"refusal of the bad index": False}
    owners = {}
    for name, tensor in tensors.items():
        seen[f"dtype and shape of {name}"] = tensor.dtype, tuple(tensor.shape)
        seen[f"values of {name}"] = tensor.detach().clone()
        seen[f"first to share the storage of {name}"] = owners.setdefault(tensor.untyped_storage().data_ptr(), name)
        seen[f"strides of {name}"] = [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]
        seen[f"storage offset of {name}"] = tensor.storage_offset()
        seen[f"requires_grad of {name}"] = tensor.requires_grad
    for name, version in versions.items():
        seen[f"whether the version of {name} moved"] = arguments[name]._version != version
    tracked = [tensor for tensor in tensors.values() if tensor.requires_grad]
    if tracked:
        loss = loss_before_writes(tracked, overwritten, power=order)
        leaves = {name: tensor for name, tensor in buffers.items() if tensor.is_leaf and tensor.requires_grad}
        if order == 2:
            slopes = torch.autograd.grad(loss, list(leaves.values()), create_graph=True, allow_unused=True)
            slopes = {name: slope for name, slope in zip(leaves, slopes) if slope is not None}
            seen |= {f"first gradient of {name}": slope.detach().clone() for name, slope in slopes.items()}
            loss = loss_before_writes(slopes.values(), overwritten, power=1)
        loss.backward()
        seen |= {f"gradient of {name}": tensor.grad for name, tensor in buffers.items() if tensor.is_leaf}
    return seen


def loss_before_writes(tensors, overwritten, power):
    """A loss of these tensors, after which the caller writes those in `overwritten`."""
    loss = sum(((tensor * data(*tensor.shape, seed=n)) ** power).sum() for n, tensor in enumerate(tensors))
    with torch.no_grad():
        for tensor in overwritten:
            tensor.add_(7)
    return loss.real


def compare(expected, actual, tolerance):
    """Raise AssertionError at the first difference between two observations."""
    for what, wanted in expected.items():
        got = actual.get(what)
        if isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor):
            if torch.equal(wanted, got):
                continue
            largest = wanted.cdouble().abs().nan_to_num(posinf=0).max().item()
            is_rounded = wanted.is_floating_point() or wanted.is_complex()
            rtol, atol = (1e-4, tolerance + 1e-5 * largest) if is_rounded else (0, 0)
            torch.testing.assert_close(
                got, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text, what=what: f"{what}: {text}"
            )
        elif type(wanted) is not type(got) or wanted != got:
            raise AssertionError(f"{what}: eager {wanted}, compiled {got}")
