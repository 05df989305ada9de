"""Derivatives beyond one plain backward pass.

Under `create_graph=True` a compiled graph's gradient is itself a compiled graph, with a backward pass of its own. So
one mechanism gives every order:

- `gradient_graph` appends a call of `autograd.grad` to Dynamo's graph, which is then traced like any other.
- `residuals` cuts the forward pass off that trace, and feeds the rest from what the forward pass has saved.
  `numbering` tells it which values those are.
- `histories` leads autograd from the gradient back to the inputs, whose elements nobody has kept.
- `differentiable` takes over the backward pass, and `gradients` compiles what that asks for.

`transforms` deals with batched and dual tensors. `inner_gradients`, `hidden_paths` and `autograd_functions` concern
Dynamo's graph.
"""
