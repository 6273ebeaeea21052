"""The part of a daemon that talks to Kubernetes.

It watches the NPUModels and its own Node, and loads the models that select that node. `reporter`
publishes their state, and `directory` finds peers to forward the other models' requests to.
`readiness` keeps a new daemon unready while it lacks a model that was being served.
"""
