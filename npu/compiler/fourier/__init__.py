"""Fast Fourier transforms, expanded into the other primitives so that they run on the MME.

`stages` builds a mixed-radix Cooley-Tukey FFT, with the four-step algorithm for long sequences and
Bluestein's for lengths with large prime factors. `factors` chooses the radices and blocking, and
`tables` computes the twiddle factors. `sides` pads the input, and handles one-sided spectra.
"""
