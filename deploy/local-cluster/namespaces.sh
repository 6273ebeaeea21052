# shellcheck shell=bash
# Makes a machine within this one. The control plane is such a machine, and each node is one in it.

namespaces=(--cgroup --ipc --mount --net --pid --uts)

# Prints "CONTROLLERS PATH" for each cgroup v1 hierarchy.
hierarchies() {
    awk -F: '$2 {print $2, $3}' /proc/self/cgroup
}

own_cgroups() {
    hierarchies | while read -r controllers path; do
        echo "/sys/fs/cgroup/${controllers#name=}$path"
    done
}

# enter_cgroups NAME: moves into a child of each present cgroup, so that its limits still apply.
enter_cgroups() {
    local parent setting
    for parent in $(own_cgroups); do
        mkdir -p "$parent/$1"
        for setting in cpuset.cpus cpuset.mems; do
            [[ ! -e $parent/$setting ]] || cat "$parent/$setting" >"$parent/$1/$setting"
        done
        echo $BASHPID >"$parent/$1/cgroup.procs"
    done
}

# isolate NAME COMMAND...: becomes COMMAND, in new cgroups and namespaces that end with it or with
# the calling script.
isolate() {
    enter_cgroups "$1"
    exec env --default-signal setpriv --pdeathsig KILL \
        unshare "${namespaces[@]}" --kill-child --mount-proc catatonit -- "${@:2}"
}

# Run inside: hides the folders that Kubernetes writes to, and all cgroups but the machine's own.
mount_private_folders() {
    local controllers folder
    mount -t sysfs -o ro sysfs /sys
    for folder in /sys/fs/cgroup /run /var/lib /var/log; do
        mount -t tmpfs -o mode=755 tmpfs $folder
    done
    hierarchies | while read -r controllers _; do
        mount --mkdir -t cgroup -o "${controllers/#name=/none,name=}" \
            cgroup "/sys/fs/cgroup/${controllers#name=}"
    done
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
