"""Card state: the files through which the processes of a node share its cards.

`node` lays out the folders, `slots` is each holder's file, and `usage` sums over the slots.
`statefile` reads and writes them all safely.
"""
