"""What the plugin tells the API server about its Node and the pods on it.

`reporter` sets the Node's labels and posts its Events, `eviction` warns and evicts the pods of dead
cards, and `events` builds the Events of both. `unlabel` is the command that removes the labels.
"""
