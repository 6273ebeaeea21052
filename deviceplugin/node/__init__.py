"""What the plugin tells the API server about its Node.

`reporter` sets labels and posts Events, and `unlabel` is the command that removes the labels.
"""
