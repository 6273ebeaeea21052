"""The inference daemon and its client. Its commands are public, and its modules are private.

A request goes from an adapter in `api/` to `dataplane/`, which authorises, admits, routes and
counts it. From there it goes either to another daemon through `peers/`, or to one of the loaded
`models/`, whose engine in `engines/` batches it and runs it on an NPC cluster. Text, images and
audio go through the model's task in `tasks/`, or one of the built-in `backends/`. Compiling and
decoding files are left to `workers/`.

Which models are loaded is declared in a `repository/`, on the command line or in `k8s/`. `core/`
has the dataclasses that all of these exchange, and `system/` their use of memory and threads.
`app.py` wires them together from `settings.py`.
"""
