"""Fast Fourier transforms, expanded into the other primitives so that they run on the MME.

`stages` builds a mixed-radix Cooley-Tukey FFT, with the four-step algorithm for long sequences and
Bluestein's for lengths with large prime factors. `factors` chooses the radices and blocking,
`tables` computes the twiddle factors, and `scaling` keeps FP16 stages in range. `sides` pads the
input, and handles the one-sided spectra of real signals.
"""
