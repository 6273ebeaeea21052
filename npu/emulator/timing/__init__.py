"""The timing model: how long the card would take. No figure here is measured.

`simulation` times a program phase by phase, with `npcs`, and gives a `timeline`, which `totals`
sums up. `pmu` gives only the counters, and `loops` estimates those for a looped program in closed
form. `links` times copies over PCIe and between NPC clusters.
"""
