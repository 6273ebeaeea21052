"""The devices that the plugin advertises, and their health.

`card` creates and checks one card, and `devices` combines the cards into snapshots. `device_ids`
names devices for the kubelet, `placement` chooses among the free ones, and `mounts` is what a
container gets. `allocations` says which containers have them now. `holders` looks after the
folder that they can write, with the help of `sweep`.
"""
