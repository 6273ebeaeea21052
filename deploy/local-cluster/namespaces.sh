# shellcheck shell=bash
# Makes a machine within this one. The control plane is such a machine, and each node is one in it.
source "$scripts/cgroups.sh"

namespaces=(--ipc --mount --net --pid --uts)  # `boot` adds the cgroup namespace.

# isolate NAME COMMAND...: becomes COMMAND, in new cgroups and namespaces that end with it or with
# the calling script.
isolate() {
    exec env --default-signal setpriv --pdeathsig KILL \
        unshare "${namespaces[@]}" --kill-child --mount-proc "$scripts/boot" "$@"
}

# Run inside: hides the folders that Kubernetes writes to, and all cgroups but the machine's own.
mount_private_folders() {
    local folder
    mount -t sysfs -o ro sysfs /sys
    for folder in /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $folder
    done
    mount_cgroups
    delegate_controllers
}

# Run inside: most of /proc/sys is shared with the host, and the kubelet insists on writing these
# settings. It gets copies.
protect_kernel_settings() {
    local setting
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount -o remount,bind,ro /proc/sys
    for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} \
        kernel/keys/{root_maxbytes,root_maxkeys}; do
        install -D "/proc/sys/$setting" "/run/sysctl/$setting"
        mount --bind "/run/sysctl/$setting" "/proc/sys/$setting"
    done
}

# daemon COMMAND...: in the background, with a log, and out of the terminal's reach.
daemon() {
    setsid "$@" </dev/null &>>"$CLUSTER_DIR/logs/$(hostname)-$(basename "$1").log" &
}

# supervise COMMAND...: as an init system would, starts the daemon again whenever it ends.
supervise() {
    while true; do
        daemon "$@"
        echo $! >"/run/$1.pid"
        wait $! 2>/dev/null || sleep 1
    done
}
