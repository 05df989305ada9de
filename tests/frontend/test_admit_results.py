"""Results that are views."""

import torch

from ..support import conformance, outcome, ramp


@conformance
def test_views_of_an_updated_input_under_dynamic_shapes(compile):
    def f(cache, other):
        cache[1] = -1
        return cache[: other.shape[0]], cache.view(other.shape[0] + 1, -1).T, cache.chunk(2, 1)[1], cache.data

    f, caches = compile(f, dynamic=True), [ramp(4, 6), ramp(6, 8)]
    return [f(cache, ramp(len(cache) - 1)) for cache in caches], caches


@conformance
def test_view_shaped_like_another_tensor(compile):
    x, weight = ramp(6), ramp(2, 3).requires_grad_()
    return compile(lambda x, w: (x.view_as(w.sin()), x.view((w * 2).size())), dynamic=True)(x, weight), x


@conformance
def test_views_keep_the_grad_mode_they_were_made_in(compile):
    def f(x):
        work = x * 2
        with torch.no_grad():
            frozen = work[1:]
        return frozen, work[:2], work.detach()

    results = compile(f)(ramp(4).requires_grad_())
    return results, [result.grad_fn is None for result in results], torch.is_grad_enabled()


@conformance
def test_results_on_one_storage_share_a_version(compile):
    head, tail = compile(lambda x: (x * 2).chunk(2))(ramp(6))
    loss = (head * ramp(3).requires_grad_()).sum()
    tail.add_(1)
    return outcome(loss.backward)


@conformance
def test_each_view_belongs_to_its_own_input(compile):
    buffer = ramp(12)
    return compile(lambda a, b: (a[1:], b[1:], a + b))(buffer[:4], buffer[6:10]), buffer


@conformance
def test_a_result_may_be_written_to(compile):
    def f(x, w):
        work = x * 2
        work.view(-1).add_(1)
        return work, x.expand(2, 3, 3) @ w

    x, w = ramp(3, 3).requires_grad_(), ramp(3, 3).requires_grad_()
    work, product = compile(f)(x, w)
    (work.mul_(3).sum() + product.relu_().sum()).backward()
    return work, product, x.grad, w.grad


@conformance
def test_a_fake_kernels_short_cut_is_no_alias(compile):
    def f(x):
        shuffled = torch.nn.functional.channel_shuffle(x, 1)
        x.neg_()
        return shuffled, shuffled[0]

    x = ramp(1, 2, 2, 2)
    return compile(f)(x), x
