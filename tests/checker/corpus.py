"""Small programs whose plans cover the ways in which memory is reused."""

import torch
import torch.nn.functional as F

from ..fuzz.prelude import bump_, exchange_, push_apart_, subtract_from_


def shift(x, y, index):
    x[1:] = x[:-1].clone()
    y[:, :-1] = y[:, 1:] * 2
    return x.sum(1)


def transpose(x, y, index):
    x.copy_(x.t() + y)
    y.add_(y.flip(0))
    return x * y


def swap(x, y, index):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old + 1


def rows_and_columns(x, y, index):
    x[0] = x[1] + y[2]
    x[:, 0] = x[:, 1] * 2
    y[::2] = y[1::2]
    y.diagonal().add_(1)
    return x @ y


def old_value_returned(x, y, index):
    before = x.clone()
    x[2] = y[0]
    edited = y.clone()
    edited[:, 1] = 0
    return before, edited, x[1], y * 1


def two_edits_of_one_value(x, y, index):
    product = x @ y
    first, second = product.clone(), product.clone()
    first[0] = 1
    second[1] = 2
    return first, second, product


def scatters(x, y, index):
    x.index_add_(0, index, x[:2] * 2)
    y[index] = y[index].flip(0) + 1
    return x[:, index]


def cache(x, y, index):
    x.index_copy_(0, index, y[:2])
    return torch.softmax(y @ x.t(), -1) @ x


def normalize(x, y, index):
    x /= x.sum(1, keepdim=True)
    y -= y.mean(0)
    return x.amax(1), y.var(1)


def running_statistics(x, y, index):
    return F.batch_norm(x, y[0], y[1], training=True).relu_()


def optimizer(x, y, index):
    gradients = [x @ y, y @ x]
    torch._foreach_mul_(gradients, 0.1)
    torch._foreach_sub_([x, y], gradients)
    return gradients


def masks_and_padding(x, y, index):
    x.masked_fill_(y > 0, 0)
    y.copy_(F.pad(y[:, 1:], (0, 1)))
    return torch.cat([x, y]), x.roll(1, 0)


def pieces(x, y, index):
    edited = torch.zeros(24)
    edited[:4], edited[12:] = x.sum(0).flip(0), y[1:].flatten()
    edited[2:9] = x[:2].flatten()[:7]
    x[0], x[2:] = y[0].exp(), y[2:] * 2
    return edited


def other_dtypes(x, y, index):
    x.view(torch.int16)[:, 1::2] = 0
    y.view(torch.int32).add_(1)
    return x.view(torch.float64) * 2, y.half()


def custom_operators(x, y, index):
    before = x * 2
    bump_(x[0])
    subtract_from_(x[0], x[:2])
    push_apart_(y[0], y[:, 1])
    return before, exchange_(y[2:], 6)


def random_numbers(x, y, index):
    x.add_(torch.rand_like(x))
    return F.dropout(y, 0.5) + torch.randn(4)


def found_sizes(x, y, index):
    chosen = x[x > 0] * 2
    x.mul_(y.sum().item())
    return chosen.sum()


def training(x, y, index):
    hidden = F.layer_norm(x @ y, (4,))
    hidden[0] = 0
    return hidden.tanh_() * x


def ring(x, y, index):
    line = x.view(-1)
    line += line.roll(1) - line.roll(-1)


def components(x, y, index):
    pairs = torch.stack([x, y], -1).view(-1, 2)
    pairs += pairs.flip(1)
    return pairs * pairs.sum(1, keepdim=True)


def arguments(*, gapped=False, requires_grad=False):
    x = torch.randn(4, 8)[:, ::2] if gapped else torch.randn(4, 4)
    return x.requires_grad_(requires_grad), torch.randn(4, 4), torch.tensor([2, 0])


# Each program with the keywords of `arguments` and of torch.compile.
CORPUS = [
    *((program, {}, {}) for program in (shift, transpose, swap, rows_and_columns, old_value_returned, scatters, cache)),
    *((program, {}, {}) for program in (two_edits_of_one_value, normalize, running_statistics, optimizer)),
    *((program, {}, {}) for program in (masks_and_padding, pieces, other_dtypes, custom_operators, random_numbers)),
    *((program, {}, {}) for program in (ring, components)),
    *((program, {"gapped": True}, {}) for program in (transpose, optimizer)),
    *((program, {}, {"dynamic": True}) for program in (shift, rows_and_columns)),
    (found_sizes, {}, {"fullgraph": True}),
    (training, {"requires_grad": True}, {}),
]
