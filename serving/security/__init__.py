"""Who may call the daemon, on any transport.

`tls.py` and `tokens.py` read the files. `credentials.py` holds what is in them, reloads it when
they change, and checks a caller's token for the data plane. `origins.py` keeps web pages out.
`source_credentials.py` has what the daemon itself shows to the sources of its models.
"""
