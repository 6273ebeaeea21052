"""Building blocks that operators of several families share. Nothing here is an ONNX operator.

- `indices`: index tensors, bounds checks, and gathers and scatters on a flattened tensor.
- `dynamic_axes`: an `axes` operand that is known only at run time.
- `algebra`: matrix products and vector norms.
- `windows`: the strides, dilations and padding of convolution and pooling.
- `interpolation`: linear and cubic filter taps.
- `atan2`: recognises the pattern that exporters write for atan2.
"""
