"""The option `cudagraphs`: replaying a launcher's work as a CUDA graph, with nothing observable changed.

A CUDA graph fixes every address, size and scalar. A call is made to fit one like this:

- `obstacles` rules out the plans whose work depends on more than those, or needs the host.
- `interface` says what a call passes, and which of it a graph fixes.
- `placement` decides, from where the inputs have been, which are used where they lie and which are copied.
- `capture` is one graph. It copies the moving inputs in and the results out, and lends what backward needs.
- `arena` owns the captures of a device and bounds them.
- `replayer` puts these together for each call, and launches plainly when no capture fits.
"""

from .replayer import Replayer, trial_captures

__all__ = ["Replayer", "trial_captures"]
